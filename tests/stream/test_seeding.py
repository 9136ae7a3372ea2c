import random
from functools import partial
from types import SimpleNamespace

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.stream import seeding
from tests.stream.pipelines import flat, saved

MODULE_GENERATOR = np.random.default_rng(0)


def from_module(_):
    return MODULE_GENERATOR.random()


def from_argument(_, generator):
    return generator.random()


class Noisy:
    def __init__(self):
        self.transform = SimpleNamespace(generators=[np.random.RandomState(0)])

    def __len__(self):
        return 12

    def __getitem__(self, _):
        return self.transform.generators[0].rand()


class FromModule(Noisy):
    def __getitem__(self, index):
        return from_module(index)


class Overriding(FromModule):
    def __getitem__(self, index):
        return super().__getitem__(index)


class Crowded(Noisy):
    def __init__(self):
        vars(self).update({f"setting_{n}": n for n in range(40)})
        self.generators = [np.random.default_rng(0) for _ in range(40)]

    def __getitem__(self, _):
        return self.generators[-1].random()


class Late(Noisy):
    generator = None

    def __getitem__(self, _):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


def held_generators():
    closed_over, numbers = random.Random(0), db.range(12, 4)
    in_source = np.random.default_rng(0)
    return [
        numbers.map(from_module),
        numbers.map(dh.step(lambda _: closed_over.random(), random=True)),
        numbers.map(from_argument, generator=np.random.Generator(np.random.Philox(0))),
        numbers.map(partial(from_argument, generator=np.random.default_rng(0))),
        db.from_delayed([dask.delayed(lambda: list(in_source.random(3)))() for _ in range(4)]),
        numbers.map(partial(lambda _, g: g.spawn(1)[0].random(), g=np.random.default_rng(0))),
        Noisy(),
        Overriding(),
        Crowded(),
    ]


def in_processes():
    return dask.config.set(scheduler="processes", num_workers=2)


@pytest.mark.slow
def test_generators_that_functions_hold_repeat_no_draw_in_any_worker_or_epoch():
    mixture = dh.mix(held_generators())
    with in_processes(), dh.stream(mixture, 108) as loader:
        draws = flat(loader) + flat(loader)
    assert len(set(draws)) == 216
    with dask.config.set(scheduler="sync"):
        assert flat(dh.stream(mixture, 108)) == draws[:108]


class Augmenter:
    def apply(self):
        return MODULE_GENERATOR.random()


class WithProperty:
    noise = property(lambda _: MODULE_GENERATOR.random())


class WithStaticMethod:
    draw = staticmethod(lambda: MODULE_GENERATOR.random())


class DrawsWhenMade:
    def __init__(self):
        self.value = MODULE_GENERATOR.random()


@pytest.mark.parametrize(
    "draw",
    [
        partial(lambda _, held: held.apply(), held=Augmenter()),
        partial(lambda _, held: held.noise, held=WithProperty()),
        lambda _: WithStaticMethod.draw(),
        lambda _: DrawsWhenMade().value,
    ],
)
def test_a_generator_that_any_method_names_is_seeded(draw):
    def draws(seed):
        return flat(dh.stream(db.range(4, 1).map(draw), seed=seed, num_workers=0))

    assert draws(0) == draws(0) != draws(1)


def test_under_a_tile_the_users_functions_are_seeded_and_ours_are_not_searched(monkeypatch):
    noise = da.zeros(4, chunks=2).map_blocks(lambda x: x + from_module(x), meta=np.empty(0))
    searched, search = set(), seeding.generators_held_by

    def recording(functions):
        searched.update(function.__module__ for function in functions)
        return search(functions)

    def draws():
        return [x for batch, _ in dh.stream((noise, np.arange(4)), 2, num_workers=0) for x in batch]

    monkeypatch.setattr(seeding, "generators_held_by", recording)
    assert draws() == draws()
    assert searched == {__name__}


def test_a_generator_that_the_first_call_makes_is_seeded_from_the_second():
    with dask.config.set(scheduler="sync"):
        one, other = (flat(dh.stream(Late(), seed=seed)) for seed in (0, 1))
    assert len({*one[1:], *other[1:]}) == 22


def test_the_seed_decides_what_the_global_generators_draw_and_spares_the_consumers():
    def draw(sample):
        return (*sample, np.random.rand(), random.random())

    def consumer_state():
        return np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()

    bag = db.from_sequence([()] * 8, 4).map(dh.step(draw, random=True)).map(draw).map(draw)
    before = consumer_state()
    with in_processes(), dh.stream(bag, 3, collate=list) as loader:
        running = iter(loader)
        head, state = next(running), saved(loader)
        first, second = [head, *running], list(loader)
        loader.load_state_dict(state)
        assert list(loader) == first[1:]
    assert len({x for batch in first + second for sample in batch for x in sample}) == 2 * 8 * 6
    assert consumer_state() == before


def test_in_threads_the_consumers_generators_are_not_seeded():
    bag = db.range(4, 1).map(lambda _: np.random.rand())
    assert flat(dh.stream(bag)) != flat(dh.stream(bag))


def test_dasks_random_arrays_keep_their_values():
    for array in (
        da.random.default_rng(1).random(8, chunks=3),
        da.random.RandomState(1).random_sample(8, chunks=3),
    ):
        assert flat(dh.stream(array)) == array.compute().tolist()


@pytest.mark.slow
def test_torchs_generators_are_seeded_too():
    torch = pytest.importorskip("torch")

    def late_import(_):
        import torch

        return torch.rand((), dtype=torch.float64).item()

    def draws(function):
        with (
            dask.config.set(scheduler="processes", num_workers=1),
            dh.stream(db.range(6, 3).map(function)) as loader,
        ):
            first, second = flat(loader), flat(loader)
            loader.set_epoch(0)
            assert flat(loader) == first
        return first + second

    generator, before = torch.Generator().manual_seed(0), torch.get_rng_state()
    assert len(set(draws(late_import))) == 12
    assert len(set(draws(lambda _: torch.rand((), generator=generator).item()))) == 12
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("hold", [SimpleNamespace, lambda table: partial(len, table)])
def test_a_table_that_grows_while_it_is_searched_does_not_fail_the_stream(hold):
    table = {}

    class Grows:
        """Does, whenever it is looked at, what another thread might do at that moment."""

        @property
        def __class__(self):
            table[len(table)] = None
            return Grows

    table.update(first=Grows(), second=Grows())
    held = hold(table=table)

    def double(value):
        return 2 * value if held else None

    numbers = db.range(8, npartitions=2).map(double)
    loader = dh.stream(numbers, batch_size=4, shuffle=False, optimize=False, num_workers=0)
    assert flat(loader) == [0, 2, 4, 6, 8, 10, 12, 14]
    assert len(table) > 2
