import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

from dask_hybrid.devices.compare_results import differences

X = np.array([1.0, 0.0, np.nan, np.inf])
TABLE = pd.DataFrame({"a": [1.0, np.nan], "s": ["x", None], "n": pd.array([1, None])})
LABELLED = xr.DataArray([1.0, 2.0], {"x": [1, 2]}, name="a")


@pytest.mark.parametrize(
    ("cpu", "gpu"),
    [
        (X, X + 1e-12),
        (X.astype("f4"), X.astype("f4") + 1e-6),
        ({"a": [1, "text", None, float("nan")]}, {"a": [1, "text", None, float("nan")]}),
        (np.array(["NaT"], "M8[s]"), np.array(["NaT"], "M8[s]")),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 3], mask=[0, 1])),
        (np.empty((0, 2)), np.empty((0, 2))),
        (TABLE, TABLE.assign(a=TABLE.a + 1e-12)),
        (LABELLED.to_dataset(), LABELLED.to_dataset() + 1e-12),
        (sparse.eye_array(2).tocsr(), sparse.eye_array(2).tocsr()),
    ],
)
def test_rounding_and_missing_values_are_no_difference(cpu, gpu):
    assert differences(cpu, gpu, None, None) == []


@pytest.mark.parametrize(
    ("cpu", "gpu", "expected"),
    [
        ([1], (1,), "result: type is list on the CPU and tuple on the GPU"),
        (np.float64(1), np.float32(1), "result: dtype is float64 on the CPU and float32 on"),
        (X, X[:2], "result: shape is (4,) on the CPU and (2,) on the GPU"),
        (X, X + 1e-5, "result: 2 of 4 values differ (rtol=1e-07, atol=1e-07)"),
        (X, X[[0, 1, 1, 3]], "[2] is nan on the CPU and 0.0 on the GPU"),
        (X, X * [1, 1, 1, -1], "[3] is inf on the CPU and -inf on the GPU"),
        (X * 1e-20, X * 2e-20, "1 of 4 values differ"),
        (np.array([1, 1, 1e20]), np.array([1, 2, 1e20]), "[1] is 1.0 on the CPU and 2.0"),
        (np.array([2**60]), np.array([2**60 + 1]), "1 of 1 values differ;"),
        (np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1]), "1 of 1 values differ"),
        ({"a": (0, 1)}, {"a": (0, 2)}, "result['a'][1]: value is 1 on the CPU and 2 on the GPU"),
        ({"a": 1}, {}, "result['a']: only the CPU body returns it"),
        ([1], [1, 2], "length is 1 on the CPU and 2 on the GPU"),
        ("a", "b", "value is 'a' on the CPU and 'b' on the GPU"),
        (TABLE, TABLE.assign(s=["y", None]), "result['s']: 1 of 2 values differ"),
        (TABLE.a, TABLE.a.set_axis([1, 0]), "result.index"),
        (LABELLED, LABELLED.assign_coords(x=[1, 3]), "result.coords['x']: 1 of 2"),
    ],
)
def test_each_difference_says_where_and_what(cpu, gpu, expected):
    assert expected in "\n".join(differences(cpu, gpu, None, None))


def test_a_tolerance_also_covers_unsigned_integers():
    cpu, gpu = np.array([5, 0], "u1"), np.array([6, 1], "u1")
    assert differences(cpu, gpu, None, None) and not differences(cpu, gpu, None, 1)


def test_a_long_list_of_differences_is_cut_short():
    assert differences([0] * 100, [1] * 100, None, None)[20:] == ["and more"]
