"""Which rule describes which type."""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
import logging
import os
import pathlib
import threading
import types
import weakref
from operator import attrgetter
from typing import Any

from dask_hybrid.resultcache.fingerprint import (
    arrays,
    declared,
    functions,
    modules,
    objects,
    storage,
    tasks,
)
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable, kind_of
from dask_hybrid.resultcache.fingerprint.walker import Inline, Rule, Walker


def _by(*attributes: str) -> Rule:
    state = attrgetter(*attributes)
    return lambda walker, value: walker.add((type(value), state(value)))


def _refuse(advice: str) -> Rule:
    def rule(walker: Walker, value: Any) -> None:
        raise Unfingerprintable(f"a {kind_of(value)} {advice}")

    return rule


def _add_memoized(walker: Walker, wrapper: Any) -> None:
    if not modules.add_by_name(walker, wrapper):
        _, mentions = walker.add_apart(wrapper.__wrapped__)
        if any(each.loads for each in mentions):
            walker.mentions.memos.append(wrapper)


def _add_curry(walker: Walker, curry: Any) -> None:
    if not modules.add_by_name(walker, curry):
        objects.add_partial(walker, curry)


_ON_THE_CLUSTER = _refuse("stands for state on the cluster; pass the value that it holds")
_LAZY = _refuse("is computed inside the step; pass it as an argument of the Dask call instead")
_ITERATOR = _refuse("is used up as it is read; pass a list")

# For these types alone: a subclass may add state and behaviour.
_EXACT: dict[type, Rule | Inline] = {
    str: objects.add_text,
    bytes: objects.add_bytes,
    bytearray: objects.add_bytes,
    memoryview: objects.add_memoryview,
    complex: Inline(lambda walker, value: walker.tag(f"complex {value!r}")),
    slice: Inline(lambda walker, s: walker.add((slice, s.start, s.stop, s.step))),
    tuple: objects.add_sequence,
    list: objects.add_sequence,
    dict: objects.add_mapping,
    set: objects.add_set,
    frozenset: objects.add_set,
    object: objects.add_kind,
    types.MappingProxyType: objects.add_mapping,
    types.FunctionType: functions.add_function,
    types.MethodType: objects.add_method,
    types.GeneratorType: _ITERATOR,
    weakref.ref: lambda walker, reference: walker.add(("weak", reference())),
    weakref.WeakKeyDictionary: objects.add_mapping,
    weakref.WeakValueDictionary: objects.add_mapping,
    weakref.WeakSet: objects.add_set,
    type(threading.Lock()): objects.add_kind,
    type(threading.RLock()): objects.add_kind,
    threading.local: objects.add_kind,
    type(os.environ): objects.add_environment,
    type(functools.cache(len)): _add_memoized,
}

# For these types and their subclasses. Those of libraries are given by package and name, so
# that nothing is imported for the sake of this table.
_INHERITED: dict[type | str, Rule | Inline] = {
    type: modules.add_class,
    types.ModuleType: modules.add_module,
    types.BuiltinFunctionType: objects.add_builtin,
    property: _by("fget", "fset", "fdel"),
    staticmethod: _by("__func__"),
    classmethod: _by("__func__"),
    functools.cached_property: _by("func"),
    functools.singledispatchmethod: _by("dispatcher"),
    functools.partial: objects.add_partial,
    functools.partialmethod: objects.add_partial,
    enum.Enum: objects.add_enum,
    dataclasses.Field: objects.add_field,
    pathlib.PurePath: objects.add_path,
    os.DirEntry: objects.add_path,
    io.IOBase.__base__: objects.add_stream,  # type: ignore[dict-item]
    logging.Logger: objects.add_kind,
    logging.LoggerAdapter: objects.add_kind,
    threading.Semaphore: objects.add_kind,
    "typing.TypeVar": _by("__name__"),
    "typing.ForwardRef": _by("__forward_arg__"),
    "dask_hybrid.Step": Inline(declared.add_step),
    "dask_hybrid.Hybrid": declared.add_hybrid,
    "dask.Task": Inline(tasks.add_task),
    "dask.DataNode": Inline(tasks.add_data),
    "dask.Alias": Inline(tasks.add_alias),
    "dask.TaskRef": Inline(tasks.add_reference),
    "dask.SerializableLock": objects.add_kind,
    "dask.DelayedLeaf": _by("_obj"),
    "dask.DaskMethodsMixin": _LAZY,
    "distributed.Lock": objects.add_kind,
    "distributed.Semaphore": objects.add_kind,
    **dict.fromkeys(
        (f"distributed.{n}" for n in ("Actor", "Client", "Event", "Future", "Queue", "Variable")),
        _ON_THE_CLUSTER,
    ),
    "toolz.curry": _add_curry,
    "cytoolz.curry": _add_curry,
    "numba.Dispatcher": _by("py_func", "targetoptions", "locals"),
    "numpy.ndarray": arrays.add_ndarray,
    "numpy.generic": arrays.add_scalar,
    "numpy.dtype": arrays.add_dtype,
    "numpy.RandomState": arrays.add_random_state,
    "numpy.vectorize": arrays.add_vectorized,
    "pyarrow.Array": arrays.add_arrow_array,
    "pyarrow.Buffer": arrays.add_arrow_buffer,
    "pyarrow.FileSystem": storage.add_arrow_filesystem,
    "torch.Tensor": arrays.add_tensor,
    "fsspec.AbstractFileSystem": storage.add_filesystem,
    "fsspec.AbstractBufferedFile": storage.add_remote_file,
    "fsspec.LocalFileOpener": storage.add_remote_file,
    "fsspec.OpenFile": storage.add_open_file,
    "fsspec.OpenFiles": objects.add_sequence,
    "fsspec.FSMap": storage.add_mapper,
    "upath.UPath": storage.add_universal_path,
    "zarr.Store": storage.add_zarr_store,
    "zarr.StorePath": storage.add_zarr_path,
    **dict.fromkeys(
        ("zarr.Array", "zarr.AsyncArray", "zarr.Group", "zarr.AsyncGroup"), storage.add_zarr_node
    ),
    "h5py.Dataset": storage.add_hdf5,
    "h5py.Group": storage.add_hdf5,
    "h5netcdf.BaseVariable": storage.add_h5netcdf_variable,
    "netCDF4.Variable": storage.add_netcdf4_variable,
    "xarray.CachingFileManager": storage.add_file_manager,
    "xarray.PickleableFileManager": storage.add_file_manager,
    "xarray.ZarrArrayWrapper": storage.add_xarray_zarr,
}


def rule_for(cls: type) -> Rule | Inline:
    if cls in _EXACT:
        return _EXACT[cls]
    if "cython_function" in cls.__name__:  # each release of Cython has its own type
        return objects.add_cython
    for base in cls.__mro__:
        name = f"{str(base.__module__).partition('.')[0]}.{base.__name__}"
        if rule := _INHERITED.get(base) or _INHERITED.get(name):
            return rule
    return objects.add_object
