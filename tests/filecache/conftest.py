import multiprocessing
import os
import random
import uuid

import fsspec
import pytest

from dask_hybrid.filecache import transfer
from dask_hybrid.filecache.version_lookup import version_on
from tests.servers import s3_store, web_store


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(transfer, "_FIRST_DELAY", 0.002)
    with web_store() as store:
        yield store


@pytest.fixture
def cached(tmp_path):
    """Makes filesystems that share one cache folder."""

    def make(target="http", **options):
        options.setdefault("cache_storage", tmp_path / "cache")
        return fsspec.filesystem("ssdcache", target_protocol=target, min_free=0, **options)

    return make


@pytest.fixture
def copies(tmp_path):
    """Lists the files of the entries in that folder."""
    return lambda: sorted(
        path
        for path in tmp_path.glob("cache/*/g-*/*")
        if not path.name.startswith(("index", "reads", "claims"))
    )


@pytest.fixture
def noise():
    return lambda size, seed=0: random.Random(seed).randbytes(size)


@pytest.fixture(scope="session")
def s3_options():
    with s3_store() as options:
        yield options


@pytest.fixture
def bucket(s3_options):
    name = uuid.uuid4().hex
    fsspec.filesystem("s3", **s3_options).mkdir(name)
    return name


def current_version(url, options=None):
    return version_on(*fsspec.url_to_fs(str(url), **(options or {})))


class Child:
    """A forked process that calls a function."""

    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()

        def main():
            try:
                theirs.send((function(), None))
            except BaseException as error:
                theirs.send((None, error))
            os._exit(0)

        self.process = context.Process(target=main, daemon=True)
        self.process.start()
        theirs.close()

    def result(self):
        value, error = self._pipe.recv()
        self.process.join()
        if error:
            raise error
        return value

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def fork():
    children = []

    def start(function):
        children.append(Child(function))
        return children[-1]

    yield start
    for child in children:
        child.kill()
