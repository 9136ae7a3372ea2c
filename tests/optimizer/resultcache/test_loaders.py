"""Code that loads a file once and keeps it."""

import pickle
from pathlib import Path

import cloudpickle
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import hits, run, unhashed, write

HEAD = """
import functools, pathlib, dask_hybrid as dh
loads = []
def load():
    loads.append(1)
    return pathlib.Path("WEIGHTS".lower()).read_text()
"""
RELOADED = {
    "lru_cache": "@functools.cache\ndef model(): return load()\ndef step(n): return model()",
    "setup": "@dh.hybrid(setup=lambda device: load())\ndef step(model, n): return model",
}
LAZY = {
    "global": """
model = None
def step(n):
    global model
    if model is None:
        model = load()
    return model
""",
    "attribute": """
class Step:
    _model = None
    def __call__(self, n):
        if self._model is None:
            self._model = load()
        return self._model
step = Step()
""",
    "cached_property": """
class Step:
    model = functools.cached_property(lambda self: load())
    def __call__(self, n): return self.model
step = Step()
""",
}


@pytest.mark.parametrize("source", RELOADED.values(), ids=RELOADED)
@pytest.mark.parametrize("send", [lambda x: x, lambda x: pickle.loads(cloudpickle.dumps(x))])
def test_what_was_loaded_from_an_older_file_is_loaded_again(project, source, send):
    project.write(job=HEAD + source)
    step = project.load().step
    write("weights", "old")
    assert send(step)(0) == "old"
    for text in ("new", "end"):
        write("weights", text)
        assert [run(send(step), n) for n in (1, 2, 2)] == [(text, False)] * 2 + [(text, True)]


@pytest.mark.parametrize("source", RELOADED.values(), ids=RELOADED)
def test_an_unchanged_model_is_loaded_once_and_samples_keep_their_own_records(project, source):
    project.write(job=HEAD + source)
    job = project.load()
    write("weights"), write("a"), write("b")
    step = lambda name: (Path(name.lower()).read_text(), job.step(0))  # noqa: E731
    run(step, "A"), run(step, "B")
    write("a", "two")
    assert (hits(step, "A"), hits(step, "B"), len(job.loads)) == (False, True, 1)


@pytest.mark.parametrize("source", RELOADED.values(), ids=RELOADED)
def test_a_loader_runs_again_when_a_constant_that_it_uses_changes(project, source):
    project.write(job=f"{HEAD}K = 1\ndef load(): return K\n{source}")
    job = project.load()
    run(job.step, 0)
    job.K = 2
    assert run(job.step, 0) == (2, False)


@pytest.mark.parametrize("source", LAZY.values(), ids=LAZY)
def test_every_piece_of_a_stream_depends_on_what_was_loaded_on_first_use(project, source):
    project.write(job=HEAD + source)
    for text in ("old", "new"):
        write("weights", text)
        bag = db.range(3, npartitions=3).map(dh.step(project.load().step, cache=True))
        assert list(np.concatenate(list(dh.stream(bag, 1)))) == [text] * 3


def test_the_first_weights_of_a_model_are_no_draws_of_the_step():
    torch = pytest.importorskip("torch")
    step = dh.hybrid(lambda model: model.in_features, setup=lambda _: torch.nn.Linear(2, 2))
    assert [run(step) for _ in range(2)] == [(2, False), (2, True)]


def test_state_that_the_code_keeps_for_itself_does_not_stop_it_being_stored(project):
    project.write(
        job="""
        count, squares = 0, {}
        def step(x):
            global count
            count += 1
            if x not in squares:
                squares[x] = x * x
            return squares[x]
        """
    )
    assert [run(project.load().step, 2) for _ in range(2)] == [(4, False), (4, True)]


def epoch(function, values, after_each=()):
    """The results and the hits of a stream with a piece for each value.

    One of `after_each` is called when a piece has passed the cache, and before the next begins.
    """
    outside = unhashed(edits=iter(after_each))

    def edit(value):
        next(outside.edits, int)()
        return value

    bag = db.from_sequence(values, partition_size=1).map(dh.step(function, cache=True)).map(edit)
    (batch,) = loader = dh.stream(bag, collate=list, num_workers=0)
    return batch, loader.stats()["cache_hits"]


def test_a_stream_notices_a_setting_that_changes_within_an_epoch():
    settings = {"gain": 1}
    edits = [int, lambda: settings.update(gain=2)]
    assert epoch(lambda n: n * settings["gain"], [3, 3, 3], edits) == ([3, 3, 6], 1)


def test_a_stream_stores_nothing_under_the_key_of_a_table_that_was_edited_since():
    table = {f"name {n}": 1 for n in range(3000)}

    def look_up(n):
        return n * table["name 2500"]

    assert epoch(look_up, [1, 2, 1], [lambda: table.update({"name 2500": 2})]) == ([1, 4, 2], 0)
    table["name 2500"] = 1
    assert epoch(look_up, [1, 2, 1]) == ([1, 2, 1], 2)


def test_a_stream_keeps_one_key_for_a_step_that_fills_a_long_table_itself():
    def stems():
        memo = {f"name {n}": "name" for n in range(300)}
        return epoch(lambda word: memo.setdefault(word, word[:3]), ["running", "sitting"])

    assert [stems(), stems()] == [(["run", "sit"], 0), (["run", "sit"], 2)]
