import collections
import dataclasses

import numpy as np
import xarray as xr

from dask_hybrid.devices.containers import convert, holds

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: np.ndarray
    label: str


def negate(leaf):
    return -leaf if isinstance(leaf, np.ndarray) else leaf


def test_containers_keep_their_types_and_the_originals_are_untouched():
    one = np.array(1)
    value = Pair([one], collections.defaultdict(list, a=Sample(one, "cat")))
    assert (result := convert(value, negate)) == ([-1], {"a": Sample(-1, "cat")})
    assert (type(result), result.right.default_factory) == (Pair, list)
    assert value == ([1], {"a": Sample(1, "cat")})


def test_an_array_that_appears_twice_is_converted_once():
    first, (second,) = convert([x := np.ones(2), (x,)], negate)
    assert first is second


def test_a_container_without_arrays_is_not_copied_even_if_it_holds_itself():
    value = {"names": ["a"]}
    value["self"] = value
    assert convert(value, negate) is value


def test_xarray_keeps_its_labels_and_its_index():
    coords = {"x": [1, 2], "height": ("x", [3, 4])}
    dataset = xr.Dataset({"a": ("x", [5, 6], {"unit": "m"})}, coords, {"title": "t"})
    expected = dataset.copy(data={"a": [-5, -6]}).assign_coords(height=("x", [-3, -4]))
    xr.testing.assert_identical(convert(dataset, negate), expected)
    xr.testing.assert_identical(convert(dataset.a, negate), expected.a)


def test_looking_does_not_use_up_a_generator():
    lazy = (np.array(i) for i in range(3))
    assert not holds([lazy], lambda leaf: isinstance(leaf, np.ndarray))
    assert list(convert(lazy, negate, drain=True)) == [0, -1, -2]
