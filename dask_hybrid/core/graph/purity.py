"""Whether a callable is known to have no side effects.

Only such a function may be run an extra time, or skipped on a cache hit. Each entry of the lists is
a module, which covers those below it, and the names in it, with ``*`` for all. A class of Dask's
covers its methods. Whatever is missing from them is merely never repeated or skipped.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.utils import Dispatch, methodcaller

from dask_hybrid.core._compat import Task
from dask_hybrid.core.graph.walking import held_by
from dask_hybrid.core.hashing.code import closed_over

#: Mapped over a bag, these may raise a StopIteration that silently cuts the partition short.
MAY_STOP = "first last nth second"


def _all_in(package: str, modules: str) -> dict[str, str]:
    return {f"{package}.{name}": "*" for name in modules.split()}


#: Python's and Dask's own.
PURE = {
    "builtins": """abs all any bool bytearray bytes complex dict divmod enumerate filter float
        format frozenset getattr int isinstance iter len list map max min object pow range repr
        reversed round set slice sorted str sum tuple type zip""",
    "cmath": "*",
    "collections": "Counter OrderedDict defaultdict deque",
    "functools": "partial reduce",
    "json": "dumps loads",
    "itertools": "*",
    "math": "*",
    "operator": """abs add and_ attrgetter concat contains countOf eq floordiv ge getitem gt index
        inv invert is_ is_not itemgetter le lshift lt matmul mod mul ne neg not_ or_ pos pow
        rshift sub truediv truth xor""",
    "toolz": """Compose accumulate assoc compose concat concatv count countby curry dissoc
        frequencies get get_in groupby identity itemfilter itemmap join juxt keyfilter keymap
        mapcat merge merge_sorted merge_with partition partition_all pluck _pluck_index
        _pluck_list _pluck_index_default _pluck_list_default reduceby remove sliding_window take
        topk unique valfilter valmap""",
    "dask._task_spec": "*",
    "dask.base": "flatten",
    "dask.blockwise": "*",
    "dask.core": "flatten literal",
    "dask.delayed": "finalize single_key _reconstruct_namedtuple _swap right",
    "dask.highlevelgraph": "_finalize",
    "dask._expr": "ProhibitReuse",
    "dask.layers": "concatenate_shaped reshapelist fractional_slice",
    "dask.utils": "apply concrete deepmap Dispatch homogeneous_deepmap itemgetter partial_by_order",
    "dask.bytes.core": "read_block_from_file",
    **_all_in(
        "dask.array",
        """_reductions_generic _shuffle backends chunk creation dispatch
        einsumfuncs fft gufunc image linalg ma numpy_compat overlap percentile random
        rechunk reductions reshape routines slicing stats ufunc utils wrap""",
    ),
    "dask.array.core": """_concatenate2 _elemwise_handle_where _enforce_dtype _numpy_vindex
        _pass_extra_kwargs _vindex_merge _vindex_slice_and_transpose apply_and_enforce
        concatenate3 concatenate_axes concatenate_shaped dotmany finalize getter getter_inline
        getter_nofancy""",
    "dask.bag.avro": "read_chunk read_file",
    "dask.bag.chunk": "foldby_combine2 getitem groupby_tasks_group_hash var_aggregate var_chunk",
    "dask.bag.core": """<lambda> make_group
        Bag _reduce accumulate_part chunk_distinct dictitems empty_safe_aggregate
        empty_safe_apply finalize finalize_item groupby_tasks map_chunk merge_distinct
        merge_frequencies random_sample reify safe_take split starmap_chunk to_dataframe""",
    "dask.bag.text": "*",
    **_all_in(
        "dask.dataframe",
        """_pyarrow accessor backends categorical core dispatch groupby
        hyperloglog indexing methods multi partitionquantiles rolling tseries utils
        io.demo io.io dask_expr._accessor dask_expr._categorical dask_expr._concat
        dask_expr._cumulative dask_expr._datetime dask_expr._describe
        dask_expr._dummies dask_expr._expr dask_expr._groupby dask_expr._indexing
        dask_expr._merge_asof dask_expr._quantile dask_expr._quantiles
        dask_expr._reductions dask_expr._repartition dask_expr._rolling
        dask_expr._str_accessor dask_expr._util dask_expr.datasets dask_expr.io.io
        dask_expr.io.records""",
    ),
    "dask.dataframe.dask_expr._merge": "_split_partition _split_partition_like merge_chunk",
    "dask.dataframe.dask_expr._shuffle": """AssignPartitioningIndex SetIndexBlockwise
        SimpleShuffle SortIndexBlockwise SortValuesBlockwise TaskShuffle _SetIndexPost
        _SetPartitionsPreSetIndex _select_columns_or_index""",
    "dask.dataframe.dask_expr.io.parquet": "FragmentWrapper ReadParquetPyarrowFS",
    "dask.dataframe.io.csv": "_read_csv pandas_read_text",
    "dask.dataframe.io.hdf": "_read_hdf",
    "dask.dataframe.io.json": "read_json_chunk read_json_file",
    "dask.dataframe.io.orc.arrow": "ArrowORCEngine",
    "dask.dataframe.io.orc.core": "_read_orc",
    "dask.dataframe.io.parquet.arrow": "ArrowDatasetEngine",
    "dask.dataframe.io.parquet.core": "ParquetFunctionWrapper read_parquet_part",
    "dask.dataframe.shuffle": """drop_overlap get_overlap partitioning_index set_partitions_pre
        shuffle_group shuffle_group_2 shuffle_group_get""",
    "dask_image.imread": "*",
}

#: Dask builds its collections from these. Called through `delayed`, they are the user's choice.
LIBRARY = {
    "numpy": """all allclose amax amin angle any append apply_along_axis arange argmax argmin
        argpartition argsort argwhere around array asanyarray asarray ascontiguousarray
        asfortranarray atleast_1d atleast_2d atleast_3d average bincount block broadcast_arrays
        broadcast_to choose clip column_stack compress concatenate convolve copy corrcoef
        correlate count_nonzero cov cross cumprod cumsum delete diag diagonal diff digitize dot
        dstack ediff1d einsum empty empty_like expand_dims extract eye fix flatnonzero flip fliplr
        flipud frombuffer fromfile fromfunction full full_like genfromtxt gradient histogram
        histogram2d histogramdd hstack i0 imag indices inner insert interp isclose iscomplex isin
        isneginf isposinf isreal kron linspace load loadtxt max mean median meshgrid min moveaxis
        nan_to_num nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin
        nanpercentile nanprod nanquantile nanstd nansum nanvar ndim nonzero ones ones_like outer
        pad partition percentile piecewise polyfit polyval prod ptp quantile ravel
        ravel_multi_index real repeat reshape resize roll rot90 round searchsorted select shape
        sinc size sliding_window_view sort squeeze stack std sum swapaxes take take_along_axis
        tensordot tile trace transpose trapezoid tri tril triu unique unravel_index unwrap var
        vdot vectorize vstack where zeros zeros_like bool complex64 complex128 datetime64 dtype
        float16 float32 float64 int8 int16 int32 int64 str_ timedelta64 uint8 uint16 uint32 uint64
        floating ndarray object_""",
    "numpy.fft": "*",
    "numpy.linalg": "*",
    "numpy.ma": """MaskedArray _convert2ma _frommethod _MaskedBinaryOperation
        _MaskedUnaryOperation average count filled fix_invalid getdata getmaskarray masked_array
        masked_equal masked_greater masked_greater_equal masked_inside masked_invalid masked_less
        masked_less_equal masked_not_equal masked_outside masked_values masked_where nonzero
        where""",
    # Dask's random arrays name these, and give each chunk a seed of its own.
    "numpy.random": "Generator MT19937 PCG64 PCG64DXSM Philox RandomState SFC64",
    "pandas": """DataFrame Index Series Timedelta Timestamp concat cut get_dummies isna
        json_normalize melt merge merge_asof notna pivot_table read_csv read_feather read_fwf
        read_json read_orc read_parquet read_table to_datetime to_numeric to_timedelta""",
    "toolz.itertoolz": MAY_STOP,
    "pyarrow": "array concat_tables read_table table",
    **_all_in("scipy", "fft fftpack interpolate linalg ndimage signal special"),
    "scipy.sparse": "coo_array coo_matrix csc_array csc_matrix csr_array csr_matrix hstack vstack",
    "sparse": "COO GCXS as_coo concatenate stack tensordot",
    "bottleneck": "*",
    **_all_in("dask_image", "ndfilters ndfourier ndinterp ndmeasure ndmorph"),
    **_all_in("flox", "aggregations core dask factorize lib scan xrutils"),
    **_all_in("xarray", "coding compat computation conventions"),
    **_all_in("xarray.core", "accessor_dt accessor_str duck_array_ops indexing missing nputils"),
    "xarray.core.parallel": "*",
    "xarray.backends.api": "load_dataarray load_dataset open_dataarray open_dataset",
    "xarray.core": "DataArray Dataset Variable",
}

#: Methods that are pure on whatever commonly has them, such as ``M.lower``.
METHODS = """abs argmax argmin astype casefold clip conj cumprod cumsum decode dot encode endswith
    flatten items keys lower lstrip max mean min prod ravel reshape round rsplit rstrip split
    splitlines squeeze startswith std strip sum title tolist transpose upper values var"""
#: Methods that are pure on an array or a table. On a `Path`, ``rename`` is not.
TABLE_METHODS = """add add_prefix add_suffix align all any apply assign between bfill combine
    combine_first copy corr count cov cummax cummin describe diff div divide drop drop_duplicates
    dropna eq eval explode ffill fillna floordiv ge get groupby gt head idxmax idxmin isin isna
    isnull join le lt map mask median melt memory_usage merge mod mode mul ne nlargest notna
    notnull nsmallest nunique pow quantile query radd rdiv reindex rename rename_axis replace
    reset_index rfloordiv rmod rmul rpow rsub rtruediv select_dtypes sem set_index shift
    sort_index sort_values sub tail take to_dict to_frame to_numpy to_period to_records to_series
    to_timestamp truediv unique value_counts view where
    cumcount first kurt kurtosis last size skew"""

_COMPILED = ("_ArrayFunctionDispatcher", "cython_function_or_method")
_TABLE_METHODS = frozenset(TABLE_METHODS.split())
_LISTED_METHODS = _TABLE_METHODS.union(METHODS.split())
# Functions of these modules call a method on a chunk or a table, and not on its elements.
_TABLE_CALLERS = ("dask.array", "dask.dataframe", "dask._task_spec", "dask.utils", "xarray")
_WRITING_KEYWORDS = ("out", "output", "inplace")


class Purity(enum.Enum):
    PURE = "pure"
    LIBRARY = "pure in the tasks of a collection"
    UNKNOWN = "may have side effects"


def purity_of(function: Any) -> Purity:
    if isinstance(function, methodcaller):
        return Purity.LIBRARY if function.method in _LISTED_METHODS else Purity.UNKNOWN
    if isinstance(function, np.ufunc):
        return Purity.UNKNOWN if "vectorized" in function.__name__ else Purity.LIBRARY
    module, name = _identify(function)
    # Dask's expressions put their static methods in tasks.
    is_static = module.startswith("dask") and isinstance(function, FunctionType)
    if "." in name and "<locals>" not in name and not is_static:
        return _purity_of_method(module, *name.rsplit(".", 1))
    return _listed(module, name.partition(".")[0])


def called_by(function: Any) -> list[Any]:
    """What a pure callable may go on to call."""
    if isinstance(function, np.vectorize):
        return [function.pyfunc]
    if isinstance(function, FunctionType):
        return list(closed_over(function).values())
    if isinstance(function, Dispatch | methodcaller) or type(function).__name__ in _COMPILED:
        return []
    return held_by(function)


def misapplied(caller: Any, functions: Sequence[Any]) -> tuple[Any, ...]:
    """Those of `functions` that are not safe on any element, if `caller` may give them one."""
    methods: list[Any] = [each for each in functions if isinstance(each, methodcaller)]
    maps = [each for each in methods if each.method in ("map", "apply")]
    while isinstance(caller, partial):
        caller = caller.func
    on_tables = isinstance(caller, methodcaller) or _identify(caller)[0].startswith(_TABLE_CALLERS)
    trusted = (maps or methods) if on_tables else ()
    risky = [each for each in methods if each.method in _TABLE_METHODS and each not in trusted]
    may_stop = (each for each in functions if _identify(each)[0] == "toolz.itertoolz")
    return (*risky, *(each for each in may_stop if each is not caller))


def writes_to_argument(keywords: Mapping[str, Any]) -> bool:
    """Whether these keywords make a pure function write, as ``out=`` and ``inplace=True`` do."""
    given = (keywords.get(name) for name in _WRITING_KEYWORDS)
    return any(each is True or hasattr(each, "__setitem__") for each in given)


def is_dasks_own(function: Any) -> bool:
    """Whether Dask put `function` in the graph, so that the user cannot declare it a step."""
    is_method = isinstance(function, methodcaller)
    return not is_method and _identify(function)[0].startswith(("dask.", "distributed.", "partd"))


def is_frame_reader(item: Any) -> bool:
    """`dd.read_json` hands pandas' reader to a delayed call, which is not the user's choice."""
    function = item.func if isinstance(item, Task) else None
    return isinstance(function, FunctionType) and function.__module__ == "dask.dataframe.io.json"


@cache
def _listed(module: str, name: str) -> Purity:
    parts = module.split(".")
    homes = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
    for purity, table in ((Purity.PURE, PURE), (Purity.LIBRARY, LIBRARY)):
        # The nearest entry decides, so NumPy's `choose` says nothing about `numpy.random`.
        names = next((table[home] for home in homes if home in table), "").split()
        if name in names or names == ["*"]:
            return purity
    return Purity.UNKNOWN


def _purity_of_method(module: str, owner: str, name: str) -> Purity:
    """A method of a library's class, such as ``np.ndarray.sum``."""
    purity = _listed(module, owner)
    if module == "builtins" and owner in ("str", "bytes", "int", "float"):
        return Purity.PURE
    is_wholly_pure = _listed(module, "") is not Purity.UNKNOWN
    return purity if is_wholly_pure or name in _LISTED_METHODS else Purity.UNKNOWN


def _identify(function: Any) -> tuple[str, str]:
    """The module that a callable really comes from, and its qualified name there."""
    if hasattr(type(function), "__dask_graph__"):  # a delayed object, which may compute anything
        return "", ""
    if isinstance(function, FunctionType):
        # `functools.wraps` may have copied a library's `__module__` to the user's function.
        module, name = function.__globals__.get("__name__"), function.__code__.co_qualname
    elif isinstance(function, MethodType | BuiltinFunctionType) or hasattr(
        function, "__objclass__"
    ):
        owner = getattr(function, "__objclass__", None) or function.__self__
        if owner is None or isinstance(owner, ModuleType):
            module, name = function.__module__, function.__name__
        else:
            owner = owner if isinstance(owner, type) else type(owner)
            module, name = owner.__module__, f"{owner.__name__}.{function.__name__}"
    elif isinstance(function, type) or type(function).__name__ in _COMPILED:
        module, name = function.__module__, function.__name__
    else:
        module, name = type(function).__module__, type(function).__name__
    # `_operator` is the compiled half of `operator`, and cytoolz the compiled twin of toolz.
    return str(module).lstrip("_").replace("cytoolz", "toolz"), name
