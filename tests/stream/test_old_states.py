"""Going on from the states of earlier releases. tests/released has the plain case."""

import json

import pytest

import dask_hybrid as dh
from tests.released import programs
from tests.released.test_samples import SAMPLES, same_bytecode
from tests.stream.pipelines import saved

pytestmark = same_bytecode


def sample(name):
    return json.loads((SAMPLES / "streams.json").read_text())[name]


@pytest.mark.parametrize("name", ["array", "filtered", "counted", "second-rank"])
def test_it_keeps_its_order_through_further_states_and_the_next_epoch_has_the_new_one(name):
    state, rest = sample(name).values()
    for expected in rest:
        (loader := programs.stream(name)).load_state_dict(state)
        assert programs.as_lists(next(iter(loader))) == expected
        state = saved(loader)
    fresh = programs.stream(name)  # with the same order of steps, whatever its profile says
    fresh.load_state_dict(saved(fresh) | {"plan": state["plan"], "epoch": 2})
    assert list(map(programs.as_lists, loader)) == list(map(programs.as_lists, fresh))


class Numbers:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index + int(dh.rng().integers(10)) * 100

    def __getitems__(self, indices):
        return list(map(self.__getitem__, indices))


@pytest.mark.parametrize(
    ("data", "first_batches"),  # of three epochs, as the release with version 2 gave them
    [
        (
            list(range(40)),
            [[5, 23, 6, 16, 35, 34], [18, 16, 10, 13, 14, 19], [1, 38, 18, 19, 3, 0]],
        ),
        (
            Numbers(),
            [
                [805, 223, 806, 916, 235, 834],
                [718, 916, 110, 613, 214, 419],
                [201, 338, 418, 919, 203, 0],
            ],
        ),
    ],
)
def test_later_epochs_keep_the_order_and_draws_of_version_2(data, first_batches):
    state = saved(dh.stream(data, 6, shuffle=True)) | {"version": 2}
    del state["plan"]["version"], state["plan"]["own_seed"]
    for expected in first_batches:
        (loader := dh.stream(data, 6, shuffle=True)).load_state_dict(state)
        assert next(iter(list(loader))).tolist() == expected
        state = saved(loader)


def test_it_cannot_be_divided_anew_from_one_of_several_ranks():
    with pytest.raises(ValueError, match="version 1.*Finish the epoch"):  # noqa: RUF043
        programs.stream("sequence").load_state_dict(
            {
                **(state := sample("second-rank")["state"]),
                "settings": state["settings"] | {"seed": 3},
            }
        )
