"""An epoch that began under a state of version 1. tests/released has the plain case."""

import json

import pytest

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


def test_it_cannot_be_divided_anew_from_one_of_several_ranks():
    with pytest.raises(ValueError, match="version 1.*Finish the epoch"):  # noqa: RUF043
        programs.stream("sequence").load_state_dict(
            {
                **(state := sample("second-rank")["state"]),
                "settings": state["settings"] | {"seed": 3},
            }
        )
