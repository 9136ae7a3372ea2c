import os

from dask_hybrid.core.storage.records import RecordFolder


def test_the_oldest_records_go_when_there_are_too_many(tmp_path):
    folder = RecordFolder(tmp_path, 1, lambda fields: fields["n"], most=10)
    for n in range(11):
        folder.put({f"{n:032}": {"n": n}})
        os.utime(tmp_path / f"{n:032}.json", (n, n))
    assert folder.values() == list(range(2, 11))
    assert (folder.get(f"{0:032}"), folder.get(f"{5:032}")) == (None, 5)
