from functools import partial, wraps
from types import ModuleType

import numpy as np
import pytest
from dask._task_spec import DataNode, List, Task
from tlz import compose, curry

import dask_hybrid as dh
from dask_hybrid.functions.hybrid import hybrids_in


@dh.hybrid
def double(x, by=2):
    return x * by


filters = ModuleType("filters")
filters.inner = ModuleType("filters.inner")
filters.inner.twice = double
TABLE = {"double": double}


def in_comprehension(xs):
    return [double(x) for x in xs]


def recursive(x):
    return recursive(x - 1) if x else double(x)


def decorated(function):
    return wraps(function)(lambda x: function(x))


class Pipeline:
    def __call__(self, x):
        return self.prepare(x)

    def prepare(self, x):
        return double(x)

    def unrelated(self, x):
        return x


class Holder:
    __slots__ = "function"

    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        double,
        partial(partial(double), by=3),
        curry(double)(by=3),
        compose(abs, double),
        np.vectorize(double),
        lambda x: double(x),
        lambda x, *, f=double: f(x),
        lambda x: filters.inner.twice(x),
        lambda x: TABLE["double"](x),
        in_comprehension,
        recursive,
        decorated(double),
        Pipeline(),
        Pipeline().prepare,
        Holder(double),
    ],
)
def test_a_hybrid_function_is_found_behind_wrappers(function):
    assert hybrids_in(Task("key", function, 1)) == (double,)


def test_it_is_found_in_arguments_and_nested_tasks():
    assert hybrids_in(Task("key", sum, List(Task(None, double, 1)))) == (double,)
    assert hybrids_in(Task("key", max, key=DataNode(None, {"f": [double]}))) == (double,)


@pytest.mark.parametrize("function", [np.sum, lambda x: x, Pipeline().unrelated, Holder(abs), dict])
def test_a_plain_task_holds_none(function):
    assert hybrids_in(Task("key", function, list(range(10_000)))) == ()
