"""Writes copies with wrong bytes, as the first release made them.

`samples/v1/untrusted.tar.gz` is the work of commit 56131ea. To write it again, copy this folder
into a checkout of that commit, and there run ``python -m tests.released.write_untrusted FILE``.
"""

import io
import itertools
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import fsspec

from tests.released.programs import PORT

# Each 64 KiB has a value of its own, so that bytes from the wrong place show.
MEMBER = b"".join(bytes([value]) * 65536 for value in range(128))
MEMBER_URL = "ssdcache::tar://member::memory://release/a.tar"
WEAK_URL = f"ssdcache::http://127.0.0.1:{PORT}/weak"


@contextmanager
def tar_in_memory():
    archive, memory = io.BytesIO(), fsspec.filesystem("memory")
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("member")
        member.size, member.mtime = len(MEMBER), 10**9
        tar.addfile(member, io.BytesIO(MEMBER))
    memory.pipe_file("/release/a.tar", archive.getvalue())
    yield
    memory.rm("/release", recursive=True)


def open_url(url, cache, **options):
    nested = {"tar": {"compression": "gzip"}} if url == MEMBER_URL else {}
    return fsspec.url_to_fs(url, cache_storage=cache, **nested, **options)


def write_member(cache):
    """Threads shared the archive's position. It is a race, so this goes on until it is lost."""
    fs, path = open_url(MEMBER_URL, cache)
    sys.setswitchinterval(1e-6)
    while True:
        try:
            if fs.cat_file(path) != MEMBER:
                return
        except Exception:
            fs.clear_instance_cache()
            fs, path = open_url(MEMBER_URL, cache)
        fs._drop([path])


def write_mixture(cache):
    """Ranges were joined under a weak ETag."""
    from tests import servers

    values = itertools.count()

    class Changing(dict):
        def get(self, name):
            return bytes([next(values)]) * (1 << 20)

    with servers._Server(("127.0.0.1", PORT), servers._Handler) as server:
        server.store = servers.WebStore()
        server.store.objects, server.store.etag = Changing(), lambda name, data: 'W/"same"'
        servers.threading.Thread(target=server.serve_forever, daemon=True).start()
        fs, path = open_url(WEAK_URL, cache)
        assert len(set(fs.cat_file(path))) > 1
        server.shutdown()


def main(archive):
    from tests.released.write_samples import pack_cache

    with tempfile.TemporaryDirectory() as cache, tar_in_memory():
        write_member(cache)
        write_mixture(cache)
        # After a reboot, the cache drops what was written in the last two minutes of its use.
        time.sleep(125)
        fs, path = open_url(MEMBER_URL, cache)
        assert fs.cat_file(path) != MEMBER and fs.stats()["files"] == 2
        pack_cache(Path(cache), archive)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
