import inspect
import pickle
from functools import partial, wraps

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.functions.hybrid import hybrids_in
from dask_hybrid.functions.step import Seeded


@dh.step(movable=True)
def double(x, by=2):
    """Twice x."""
    return x * by


@dh.step(random=True)
@dh.hybrid
def step_outside(x):
    return x + 1


@dh.hybrid
@dh.step(random=True)
def hybrid_outside(x):
    return x + 1


def as_explained(function):
    """The name and the declarations that the optimizer finds in a call of it."""
    with dask.config.set({"hybrid.optimizer.profile-budget": 0}):
        (chain,) = dh.explain(dask.delayed(function)(1)).chains
    return chain.before[-1].name, chain.before[-1].label


def test_a_step_is_an_ordinary_function():
    assert double(2) == 4
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert list(inspect.signature(double).parameters) == ["x", "by"]
    assert dask.delayed(double)(2, by=3).key.startswith("double-")


def test_dask_sees_the_keywords_that_it_fills_in():
    numbered = dh.step(lambda x, block_id=None: x + block_id[0])
    assert da.zeros(2, chunks=1).map_blocks(numbered, dtype=float).compute().tolist() == [0, 1]


def test_a_method_can_be_a_step():
    class Scale:
        by = 3

        @dh.step(movable=True)
        def apply(self, x):
            return x * self.by

    assert Scale().apply(2) == 6
    assert as_explained(Scale().apply) == ("apply", "movable")


def test_an_importable_step_pickles_by_reference_and_a_local_one_by_value():
    assert pickle.loads(pickle.dumps(double)) is double

    @dh.step(movable=True, after=double)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    twin = cloudpickle.loads(cloudpickle.dumps(factorial))
    assert (twin(4), twin.movable, twin.after[0].find([abs, double])) == (24, True, [1])


@pytest.mark.parametrize("function", [step_outside, hybrid_outside])
def test_step_and_hybrid_stack_in_either_order(function):
    kept = cloudpickle.loads(cloudpickle.dumps(function.on("cpu")))
    assert kept(1) == 2
    assert as_explained(kept)[1] == "random"
    assert [each.pool for each in hybrids_in(kept)] == ["cpu"]


def test_a_gpu_body_can_be_added_through_the_step():
    function = dh.step(dh.hybrid(lambda x: "cpu"), movable=True)
    assert function.gpu(lambda x: "gpu") is function
    with dask.config.set({"hybrid.emulate-gpu": True}):
        assert function.on("gpu")(0) == "gpu"


def test_following_a_hybrid_step_does_not_make_a_step_hybrid():
    assert hybrids_in(dh.step(lambda x: x, after=step_outside)) == ()


def test_a_users_decorator_is_not_covered_by_the_promise():
    logged = wraps(double)(lambda x: double(x))
    assert as_explained(logged) == ("double", "undeclared")
    assert as_explained(partial(double, by=3)) == ("double", "movable")
    assert as_explained(dh.step(partial(double, by=3)))[0] == "double"


def test_declaring_a_step_again_lifts_no_restriction():
    again = dh.step(dh.step(abs, random=True, cache=False, after="double"), movable=True)
    assert (again.movable, again.random, again.cache, len(again.after)) == (True, True, False, 1)
    assert dh.step(dh.step(abs, inputs="a"), inputs=["b"]).inputs == ("a", "b")


@pytest.mark.parametrize(
    ("declare", "error", "words"),
    [
        (lambda: dh.step(True), TypeError, "keywords"),
        (lambda: dh.step(abs, movable="no"), TypeError, "movable= must be True or False"),
        (lambda: dh.step(abs, after=3), TypeError, "after= takes steps"),
        (lambda: dh.step(abs, inputs=[3]), TypeError, "inputs= takes paths"),
        (lambda: dh.step(abs, random=True, cache=True), ValueError, "repeat one draw"),
        (lambda: dh.step(dask.delayed(abs)), TypeError, "dask.delayed"),
        (lambda: double.on("gpu"), TypeError, "add @dh.hybrid"),
    ],
)
def test_a_mistaken_declaration_names_its_remedy(declare, error, words):
    with pytest.raises(error, match=words):
        declare()


def draws(*path):
    with Seeded(*path):
        return dh.rng().random(), dh.rng().random()


def test_a_seeded_generator_depends_on_each_part_of_its_path_and_nothing_else():
    assert draws(1, 2, 3, 4) == draws(1, 2, 3, 4)
    paths = [(1, 2, 3, 4), (0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0), (1, 3, 2, 4)]
    assert len({value for path in paths for value in draws(*path)}) == 2 * len(paths)


def test_outside_a_stream_randomness_is_fresh():
    def draw_after_a_stream():
        list(dh.stream(db.range(1, 1).map(lambda _: dh.rng().random()), num_workers=0))
        return dh.rng().random()

    assert isinstance(dh.rng(), np.random.Generator)
    assert draw_after_a_stream() != draw_after_a_stream()
