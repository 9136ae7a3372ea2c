"""What is part of a result's key, beside its code and its arguments' values."""

import argparse
import functools
import importlib
import inspect
import pickle
import pkgutil
import pydoc
import threading
import types
import typing
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import run


def annotated_function(kind):
    def schema(code: kind): ...

    return schema


@pytest.mark.parametrize(
    "make",
    [
        annotated_function,
        lambda kind: typing.TypedDict("Row", {"code": kind}),
        lambda kind: typing.NamedTuple("Row", [("code", kind)]),
    ],
)
def test_an_edited_annotation_is_noticed(make):
    parse = lambda schema: typing.get_type_hints(schema)["code"]("007")  # noqa: E731
    found = [run(parse, make(kind)) for kind in (int, int, str)]
    assert found == [(7, False), (7, True), ("007", False)]


def test_what_an_annotation_in_quotes_stands_for_counts(project):
    project.write(
        job="""
        import typing
        Code = int
        def step(text: "Code"):
            return typing.get_type_hints(step)["text"](text)
        """
    )
    job = project.load()
    assert run(job.step, "007")[0] == 7
    job.Code = str
    assert run(job.step, "007")[0] == "007"


def test_a_private_attribute_that_pickling_drops_counts():
    table = pd.DataFrame({"a": [1]})
    for table._gain in (1, 2):
        assert run(lambda: table._gain) == (table._gain, False)


def test_a_setup_runs_again_when_its_objects_private_state_changes():
    class Model:
        def load(self, device):
            return self._gain

    model = Model()
    step = dh.hybrid(lambda gain: gain, setup=model.load)
    for model._gain in (1, 2):
        assert run(step) == (model._gain, False)


def assert_follows(function, *arguments):
    """Each argument in turn gives its own result, and the same one again is a hit."""
    for make in arguments:
        for is_again in (False, True):
            argument = make()
            assert run(function, argument) == (function(argument), is_again)


@pytest.mark.parametrize(
    "wrap", [dh.step, dh.hybrid, functools.cache, functools.partial, np.vectorize]
)
def test_an_attribute_that_was_set_on_a_wrapper_counts(wrap):
    def with_gain(gain):
        wrapper = wrap(lambda: None)
        wrapper.gain = gain
        return wrapper

    assert_follows(lambda each: each.gain, lambda: with_gain(1), lambda: with_gain(2))


@pytest.mark.parametrize("kind", [object, type("Mode", (), {})])
def test_sentinels_are_told_apart(kind):
    fast, exact = kind(), kind()
    choose = lambda mode: "fast" if mode["mode"] is fast else mode["mode"] is exact  # noqa: E731
    assert_follows(
        choose, lambda: {"mode": fast}, lambda: {"mode": exact}, lambda: {"mode": kind()}
    )


@pytest.mark.parametrize("make", [lambda: lambda: None, lambda: type("Tool", (), {})])
@pytest.mark.parametrize("read", [lambda tool: tool.__doc__, lambda tool: inspect.getdoc(tool)])
def test_a_docstring_counts_where_other_code_reads_it(make, read):
    def saying(text):
        tool = make()
        tool.__doc__ = text
        return tool

    assert_follows(read, lambda: saying("Add."), lambda: saying("Subtract."))
    assert [run(bool, saying(text))[1] for text in "ab"] == [False, True]


def test_the_version_of_a_module_that_is_passed_whole_counts():
    def module(version):
        made = types.ModuleType("recipes")
        made.__version__ = version
        return made

    assert_follows(lambda each: each.__version__, lambda: module("1"), lambda: module("2"))


def test_a_setting_in_a_thread_local_counts():
    settings = threading.local()
    for settings.gain in (1, 2, {"red": 1}, {"red": 2}):
        assert run(lambda: settings.gain) == (settings.gain, False)


def test_what_each_thread_keeps_for_itself_does_not_count():
    local = threading.local()

    def scale(x):
        if not hasattr(local, "owner"):
            local.owner, local.gain = threading.get_ident(), 2
        return x * local.gain

    scaled = da.arange(6, chunks=1).map_blocks(scale, dtype=int, name="scaled")
    dh.cache(scaled).compute(scheduler="threads", num_workers=2)
    assert dh.explain(dh.cache(scaled)).entries == (6, 6)


def test_a_sentinel_is_told_apart_in_an_arrays_fused_task():
    fast, exact = object(), object()

    def scaled(mode):
        ones = da.ones(2).map_blocks(lambda x, mode: x * (1 + (mode is fast)), mode, dtype=float)
        return dh.cache(ones + 1).compute()[0]

    assert [scaled(fast), scaled(exact)] == [3, 2]


def test_a_long_table_with_a_sentinel_is_no_obstacle():
    table = dict.fromkeys(map(str, range(300)), object())
    assert [run(lambda: len(table)) for _ in range(2)] == [(300, False), (300, True)]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("keep", [lambda load: load, functools.cache])
def test_an_edit_to_the_class_of_a_pickled_model_is_noticed(project, keep, protocol):
    project.write(job="class Model:\n    def predict(self): return 111")
    saved = project.load().Model(), np.ones(2), {1}
    Path("model.pkl").write_bytes(pickle.dumps(saved, protocol))
    load = keep(lambda: pickle.loads(Path("model.pkl").read_bytes())[0])

    def step():
        return load().predict()

    assert [run(step), run(step)] == [(111, False), (111, True)]
    project.edit("111", "222")
    project.forget()
    assert [run(step), run(step)] == [(222, False), (222, True)]


@pytest.mark.parametrize("keep", [lambda parse: parse, functools.cache])
def test_the_command_line_counts_where_a_step_parses_it(monkeypatch, keep):
    @keep
    def options():
        parser = argparse.ArgumentParser()
        parser.add_argument("--gain")
        return parser.parse_args()

    for gain in "12":
        monkeypatch.setattr("sys.argv", ["job.py", "--gain", gain])
        assert [run(lambda: options().gain) for _ in range(2)] == [(gain, False), (gain, True)]


def test_the_items_behind_a_progress_bar_count():
    bar = functools.partial(pytest.importorskip("tqdm").tqdm, disable=True)
    assert_follows(sum, lambda: bar([1, 2]), lambda: bar([3, 4]))


@pytest.mark.parametrize("find", [importlib.import_module, pkgutil.resolve_name, pydoc.locate])
def test_a_step_that_finds_its_code_by_a_string_is_not_stored(project, find):
    for gain in (111, 222):
        project.write(job=f"GAIN = {gain}")
        project.load()
        assert run(lambda: find("job").GAIN) == (gain, False)


LIMIT = 0


def rows_above(query, floor=1):
    return len(pd.DataFrame({"a": [1, 2, 3]}).query(query))


@pytest.mark.parametrize("step", [lambda: rows_above("a > @LIMIT"), lambda: pd.eval("3 - LIMIT")])
def test_a_global_that_only_an_expression_names_is_never_stale(monkeypatch, step):
    for limit in (1, 2):
        monkeypatch.setitem(globals(), "LIMIT", limit)
        assert run(step) == (3 - limit, False)


def test_a_query_that_is_passed_in_is_stored_unless_it_names_a_global():
    assert_follows(rows_above, lambda: "a > @floor")
    assert [run(rows_above, "a > @LIMIT") for _ in range(2)] == [(3, False)] * 2


@pytest.mark.parametrize("use", [lambda lazy: lazy.mine(), lambda lazy: lazy.mine.__call__()])
def test_an_extension_of_pandas_counts_where_a_delayed_object_names_it(monkeypatch, use):
    for gain in (1, 2):
        monkeypatch.setattr(pd.Series, "mine", lambda self, gain=gain: gain, raising=False)
        assert dh.cache(use(dask.delayed(pd.Series([0])))).compute() == gain
