"""Steps for the optimizer's tests.

They count their calls through `logging`, since a counter that they held would be part of their
fingerprint. Their costs pass on a clock of the `calls` fixture, so no load changes a decision.
"""

import logging

import dask
from dask.base import collections_to_expr

import dask_hybrid as dh

log = logging.getLogger("calls")


def called(name, seconds=0.0):
    log.info(name, extra={"seconds": seconds})


@dh.step(movable=True, cache=False)
def smooth(x):
    """Slow in proportion to its input, and gives other values on a part of it."""
    called("smooth", x.size * 2e-5)
    return x - x.max()


@dh.step(movable=True, cache=False)
def crop(x):
    called("crop")
    return x[:10]


@dh.step
def expensive(x):
    called("expensive", 0.03)
    return x * 2


def undeclared(x):
    called("undeclared")
    return x + 1


def chain(value, *functions):
    for function in functions:
        value = dask.delayed(function)(value)
    return value


def logged(caplog):
    """The product's messages. asyncio logs other tests' garbage whenever that is collected."""
    return [each.message for each in caplog.records if each.name.startswith("dask_hybrid")]


def tasks_of(*collections):
    """The tasks that a scheduler would be given."""
    return dict(collections_to_expr(collections).optimize().__dask_graph__())


def planned(*collections, **switches):
    """The names in the last chain, in their planned order."""
    return [row.name for row in dh.explain(*collections, **switches).chains[-1].after]
