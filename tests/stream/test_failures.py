import dask
import dask.array as da
import dask.bag as db
import pytest

import dask_hybrid as dh
from tests.stream.pipelines import flat


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


def decode(name):
    if name.startswith("bad"):
        raise OSError("not a picture")
    return int(name)


NAMES = ["0", "1", "2", "3", "4", "bad.jpg", "6", "bad too"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_failure_names_the_sample_and_the_step(shuffle):
    loader = dh.stream(db.from_sequence(NAMES[:7], 4).map(decode), 2, shuffle=shuffle)
    with pytest.raises(OSError) as caught:
        list(loader)
    assert str(caught.value) == (
        "decode failed on the sample at partition 1, position 1 ('bad.jpg'): OSError: not a picture"
    )
    assert 'raise OSError("not a picture")' in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError("k"), KeyError), (Picky(1, "k"), RuntimeError), (StopIteration("k"), RuntimeError)],
)
def test_an_error_keeps_its_class_if_that_can_carry_the_message(error, kind):
    def fail(_):
        raise error

    with pytest.raises(kind, match=r"^fail failed on the sample at partition 0, position 0"):
        list(dh.stream(db.range(2, 1).map(fail)))


def test_identity_is_from_before_filters_and_flatten():
    bag = db.from_sequence([["x"], ["1", "bad"]], 2).filter(lambda x: len(x) > 1).flatten()
    with pytest.raises(OSError, match="partition 0, position 1, item 1"):
        list(dh.stream(bag.map(decode)))


def test_skip_counts_and_logs(caplog):
    loader = dh.stream(db.from_sequence(NAMES, 4).map(decode), 4, on_error="Skip")
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 6]]
    assert loader.stats()["skipped"] == 2
    assert "decode failed on the sample at partition 1, position 3 ('bad too')" in caplog.text


def test_a_run_that_failed_can_go_on_with_skip():
    bag = db.from_sequence(NAMES, 4).map(decode)
    loader, seen = dh.stream(bag, 2), []
    with pytest.raises(OSError):
        for batch in loader:
            seen += batch.tolist()
    skipping = dh.stream(bag, 2, on_error="skip")
    skipping.load_state_dict(loader.state_dict())
    assert (seen, flat(skipping)) == ([0, 1, 2, 3], [4, 6])


def test_a_chunk_or_a_read_fails_as_a_whole():
    def check(block):
        if 3 in block:
            raise ValueError("three")
        return block

    array = da.arange(6, chunks=2).map_blocks(check, dtype=int)
    bag = db.from_delayed([dask.delayed(check)([i, i + 1]) for i in (0, 2, 4)])
    for source in (array, bag):
        with pytest.raises(ValueError, match=r"check.* failed on partition 1: ValueError: three"):
            list(dh.stream(source))
        loader = dh.stream(source, on_error="skip")
        assert (flat(loader), loader.stats()["skipped_partitions"]) == ([0, 1, 4, 5], 1)


def test_a_retries_annotation_is_honoured():
    failures = [OSError(), OSError()]

    def flaky(x):
        if failures:
            raise failures.pop()
        return x

    with dask.annotate(retries=2):
        bag = db.range(3, 1).map(flaky)
    assert flat(dh.stream(bag)) == [0, 1, 2]


def test_an_error_in_collate_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        list(dh.stream(db.range(3, 1), collate=lambda _: 1 / 0))


def test_a_signature_in_a_url_reaches_no_log_and_no_error(caplog):
    def fetch(url):
        raise OSError(f"403 for {url.removeprefix('https://host')}")

    failing = db.from_sequence([f"https://host/a.jpg?Policy={'a' * 500}&Signature=hush"]).map(fetch)
    assert not list(dh.stream(failing, on_error="skip"))
    with pytest.raises(OSError, match=r"a\.jpg") as caught:
        list(dh.stream(failing))
    assert "a.jpg" in caplog.text
    assert "hush" not in f"{caplog.text}{caught.value}{caught.value.__notes__}"
