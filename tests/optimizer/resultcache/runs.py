"""Running one call through the result cache, and telling whether it hit."""

import logging
import os
from pathlib import Path

import dask

import dask_hybrid as dh
from dask_hybrid.optimizer.resultcache import cache
from tests.optimizer.steps import called


def unhashed(**attributes):
    """An object through which a step reaches what it may not hold, as a logger is not hashed."""
    holder = logging.LoggerAdapter(logging.getLogger())
    vars(holder).update(attributes)
    return holder


def counted(function, *args):
    called("step")
    return function(*args)


class Counter(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.msg == "step"


def run(function, *args, **options):
    """The result of ``function(*args)`` as a step with ``cache=True``, and whether it was a hit."""
    step = dh.step(lambda *args: counted(function, *args), cache=True, **options)
    counter = Counter()
    logging.getLogger("calls").addHandler(counter)
    try:
        (fast,) = dh.optimize(dask.delayed(step)(*args))
        return fast.compute(), not counter.count
    finally:
        logging.getLogger("calls").removeHandler(counter)


def hits(function, *args, **options):
    return run(function, *args, **options)[1]


def assert_notices(change, function, *args, **options):
    """The call is cached until `change`, and again after it."""
    assert [hits(function, *args, **options) for _ in range(2)] == [False, True]
    change()
    assert [hits(function, *args, **options) for _ in range(2)] == [False, True]


def assert_never_stored(caplog, words, function, *args, **options):
    assert [hits(function, *args, **options) for _ in range(2)] == [False, False]
    (warning,) = [each for each in caplog.records if each.name == cache.__name__]
    assert words in warning.message
    assert warning.levelno == logging.WARNING


def write(path, text="one"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def rewrite(path):
    """Write the same bytes again, and put the modification time back."""
    before = os.stat(path)
    Path(path).write_bytes(Path(path).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
