import collections
import datetime
import decimal
import fractions
import pathlib
import pickle
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from dask._task_spec import DataNode, Dict, List, Task, TaskRef
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_hybrid.core.hashing import UnhashableError
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from tests.project import digest


def unlike_values():
    square = np.arange(4).reshape(2, 2)
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    titled = frame.copy()
    titled.attrs["unit"] = "m"
    named = frame.copy()
    named.name = "group"
    masked = np.ma.array([1, 2], mask=[0, 0])
    masked.unit = "m"
    words = [f"w{i}" for i in range(100)]
    loop = [1]
    loop.append(loop)
    return [
        *(None, False, True, 0, 1, 1.0, 0.0, -0.0, 1j, "1", b"1", bytearray(b"1"), 10**5000, ...),
        *((), [], {}, set(), frozenset(), (1,), [1], [[1]], [[], 1], {1}, {1.0}, loop),
        *(["a-b", "c"], ["a", "b-c"], ["ab"], ["a", "b"], "x" * 5000, "x" * 5001, "\udc80"),
        *({"a": 1, "b": 2}, {"a": 2, "b": 1}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)),
        *(collections.defaultdict(int), collections.defaultdict(list), collections.deque([1])),
        *(slice(1), slice(1, None), range(1), decimal.Decimal(1), fractions.Fraction(1)),
        *(datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)),
        *(re.compile("a"), re.compile("a", re.I), pathlib.Path("1"), int, float, np.sin, np.cos),
        *(square, square.T, square.T.copy(), square.ravel(), square.view("u8"), square[::-1]),
        *(np.broadcast_to(1, (2, 2)), np.broadcast_to(2, (2, 2)), np.empty((0, 2)), np.array(1)),
        *(np.int64(1), np.int32(1), np.datetime64(1, "s"), np.datetime64(1, "ms"), np.str_("1")),
        *(np.ma.array([1, 2], mask=mask) for mask in ([0, 0], [0, 1], [1, 0])),
        np.ma.array([1, 2], mask=[0, 1], fill_value=7),
        *(np.array(items, object) for items in (["a-b", "c"], ["a", "b-c"], [1, 2], ["1", "2"])),
        *(np.array([text], kind) for text in "ab" for kind in "SUT"),
        *(np.array([(1, k)], np.dtype("i1,f8", align=True)) for k in (1, 2)),
        *(np.random.default_rng(seed) for seed in (1, 2)),
        *(words, tuple(words), set(words), [*words, 1], [*words, 1.0], [*words, True], named),
        *([*words, b"1"], [*words, bytearray(b"1")], [*words, np.int8(49)], masked),
        *(dict.fromkeys(words), dict.fromkeys(words, 0), dict.fromkeys(words[::-1])),
        *([(word, 1) for word in words], [[word, 1] for word in words]),
        *(frame, titled, frame[["b", "a"]], frame[::-1], frame.rename_axis("i"), frame.a),
        *(frame.astype({"a": "Int64"}), frame.astype({"b": object}), frame.assign(b=["x", "z"])),
        *(pd.Categorical(["a"], ["a", "b"], ordered) for ordered in (False, True)),
        *(pd.date_range("2020", periods=2, tz=zone) for zone in (None, "UTC")),
        *(pd.MultiIndex.from_frame(frame), pd.NA, pd.NaT),
        *(pa.array([1, 2]), pa.array([1, 2])[1:], pa.array([1, None]), pa.table({"a": [1, 2]})),
        *(pa.array(["a", text]).dictionary_encode() for text in "bc"),
        *(xr.DataArray([1], {"x": [x]}, attrs={"u": u}) for x in (0, 1) for u in "ms"),
        *(Task(None, dict, a=1, b=2), Task(None, dict, a=2, b=1), Task(None, dict, 1, 2)),
        *(List(1), Dict(a=1), DataNode(None, 1), TaskRef("a"), TaskRef("b")),
    ]


def test_unlike_values_differ_and_equal_ones_agree():
    first, second = ([digest(v) for v in unlike_values()] for _ in range(2))
    assert [i for i, each in enumerate(first) if first.count(each) > 1] == []
    assert [i for i, each in enumerate(first) if second[i] != each] == []


@pytest.mark.parametrize("array", [np.empty((1, 0)), np.ones((3, 2))[::5], np.ones((2, 3)).T])
def test_an_array_has_the_same_digest_on_a_worker(array):
    assert digest(pickle.loads(pickle.dumps(array, 5))) == digest(array)


def test_tensors_that_differ_in_an_attribute_or_their_gradient_differ():
    torch = pytest.importorskip("torch")
    tensors = [torch.ones(2, requires_grad=True) for _ in range(5)]
    tensors[0].spacing, tensors[1].spacing = 1, 2
    tensors[2].grad, tensors[3].grad = torch.ones(2), torch.zeros(2)
    assert len({*map(digest, tensors), digest(tensors[4] * 1)} - {digest(tensors[4])}) == 4


def test_one_changed_element_of_a_large_array_counts():
    array = np.zeros(1_000_000)
    before = digest(array)
    array[765_432] = 1e-300
    assert digest(array) != before


nested = st.recursive(
    st.none() | st.integers(0, 2) | st.text("a:1;", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a", max_size=1), inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(nested, max_size=12))
def test_digests_are_equal_just_when_values_are(values):
    shared = Fingerprinter()
    digests = {repr(value): shared.of(value).digest for value in values}
    assert len(set(digests.values())) == len(digests)
    for value in values:
        assert Fingerprinter().of(pickle.loads(pickle.dumps(value))).digest in digests.values()


def test_the_keys_of_a_task_and_of_its_fused_parts_do_not_count():
    def fused(tag, operands=("a", "b")):
        a, b = Task(f"a{tag}", abs, -1), Task(f"b{tag}", abs, -2)
        return Task.fuse(a, b, Task(f"c{tag}", divmod, *(TaskRef(f"{o}{tag}") for o in operands)))

    assert digest(fused(1)) == digest(fused(2)) != digest(fused(1, ("b", "a")))


def test_endless_nesting_is_refused():
    value = []
    for _ in range(5000):
        value = [value]
    with pytest.raises(UnhashableError, match="nested too deeply"):
        digest(value)
