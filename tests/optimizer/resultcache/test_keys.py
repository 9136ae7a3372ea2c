"""What is part of a result's key, beside its code and its arguments' values."""

import typing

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
