"""The fingerprint of a task's result: a digest of its code, its arguments and its inputs.

It is taken where and when the task runs, so it is true of the code and the data as they are then.
Dask's keys play no part in it, and nor do the contents of files. An object that stands for stored
data, such as a zarr array, counts by where its data is. If it reads out of Python's sight, or
through a file that is already open, its files are noted too.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

from dask_hybrid.core._compat import (
    Alias,
    DataNode,
    Dict,
    GraphNode,
    NestedContainer,
    TaskRef,
    _execute_subgraph,
)
from dask_hybrid.core.graph.fused import upstream
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.hashing import (
    UnhashableError,
    distributions,
    functions,
    kind_of,
    objects,
    redact,
)
from dask_hybrid.core.hashing.hasher import (
    LONG,
    Declared,
    Hasher,
    Inline,
    Mentions,
    Notes,
    Rule,
    Tables,
    gather,
)
from dask_hybrid.optimizer.resultcache import filesystems

# Raise the number when equal digests stop meaning what they meant.
_SCHEME = f"4 {distributions.PYTHON}".encode()
_LENGTH = 32  # of a digest. A stored array's has two: one without its shape, and one with it.
_STORED_ARRAYS = ("Array", "ImplicitToExplicitIndexingAdapter")
_SHUFFLING = re.compile(r"(dask|distributed)\..*(_transfer|_unpack|p2p_barrier)")
_SHUFFLE_ID = re.compile("[0-9a-f]{32}")


class Fingerprint(NamedTuple):
    """The identity of a result. Without a digest, `refusal` says why it has none."""

    digest: bytes | None
    notes: Notes = []  # noqa: RUF012
    refusal: str | None = None


def mentions_of(fingerprints: Iterable[Fingerprint]) -> Mentions:
    return gather([each.notes for each in fingerprints])


class _ExactHasher(Hasher):
    is_exact = True
    fixed: ClassVar = {}


class Fingerprinter:
    """Takes the fingerprints of one task or one plan, and hashes each shared object once."""

    def __init__(self, tables: Tables | None = None) -> None:
        self._hasher = _ExactHasher(rule_for, tables)

    def of(self, *values: Any, inputs: Mapping[Key, Fingerprint] = {}) -> Fingerprint:
        """The fingerprint of functions, data or tasks. `inputs` are those that tasks refer to."""
        references = {}
        for key, each in inputs.items():
            if each.digest is None:
                return Fingerprint(None, refusal=each.refusal)
            references[key] = each.digest
        self._hasher.references = references
        try:
            return Fingerprint(*self._hasher.hash(*values, salt=_SCHEME))
        except UnhashableError as error:
            return Fingerprint(None, refusal=str(error))

    def of_data(self, value: Any) -> Fingerprint:
        found = self.of(DataNode(None, value))
        if found.digest and type(value).__name__ in _STORED_ARRAYS and hasattr(value, "shape"):
            unsized = _ExactHasher(_unsized_rule_for).hash(value, salt=_SCHEME).digest
            return found._replace(digest=unsized + found.digest)
        return found

    def combined(self, label: str, parts: Sequence[Fingerprint]) -> Fingerprint:
        """That of a result which `parts` decide together."""
        refused = next((each for each in parts if each.digest is None), None)
        return refused or self.of(label, *(each.digest for each in parts))

    def of_tasks(
        self, tasks: Mapping[Key, GraphNode], inputs: Mapping[Key, Fingerprint]
    ) -> Fingerprint:
        """That of the last of `tasks`, which are in order, with the notes on them all.

        A result has one digest however the tasks behind it are grouped.
        """
        found: dict[Key, Fingerprint] = {}
        for key, task in tasks.items():
            needs = {need: found.get(need) or inputs[need] for need in task.dependencies}
            if isinstance(task, Alias):
                found[key] = needs[task.target]._replace(notes=[])
            elif isinstance(task, DataNode):
                found[key] = self.of_data(task.value)
            else:
                found[key] = self.of(task, inputs=needs)
        return found[key]._replace(notes=[each.notes for each in found.values()])


def _add_task(hasher: Hasher, task: Any) -> None:
    if task.func is _execute_subgraph:
        _add_fused(hasher, *task.args)
        return
    if hasher.is_exact and isinstance(task, NestedContainer) and len(task.args) >= LONG:
        # Dask spells out a table that a step is given, whose strings are not this task's files.
        hasher.tag(type(task).__name__)
        if hasher.add_at_once(list(map(_literal, task.args))):
            return
    arguments, keywords = task.args, list(task.kwargs.items())
    if isinstance(task, Dict):
        arguments, keywords = (), list(zip(arguments[::2], arguments[1::2], strict=True))
    hasher.tag(f"task {isinstance(task, Dict)} {len(arguments)} {len(keywords)}")
    hasher.add(_as_it_runs(task.func) if hasher.is_exact else task.func)
    if hasher.is_exact and type(task.func) is FunctionType:
        arguments = _arguments_that_count(hasher, task)
    elif hasher.is_exact and task.func is getattr:  # as in ``delayed(frame).mine``
        functions.add_extensions_of_libraries(hasher, {a for a in arguments if type(a) is str})
    for argument in arguments:
        hasher.add(argument)
    for name, value in keywords:
        hasher.add(name)
        is_options = isinstance(name, str) and name == "storage_options"
        objects.add_keyword(hasher, name, _literal(value) if is_options else value)


def _as_it_runs(function: Any) -> Any:
    """The first such task of flox's alters what they all share, so the digest starts from there."""
    inner = getattr(function, "func", None) if type(function) is partial else None
    if getattr(inner, "__name__", "") == "_reduce_blockwise" and "agg" in function.keywords:
        aggregation = copy.copy(function.keywords["agg"])
        aggregation.finalize = None
        return partial(function, agg=aggregation)
    return function


def _arguments_that_count(hasher: Hasher, task: Any) -> Sequence[Any]:
    name, arguments = f"{task.func.__module__}.{task.func.__name__}", task.args
    if name.startswith("dask.array.core.getter") and _is_within_bounds(arguments[1]):
        if len(digest := _referred_to(hasher, arguments[0]) or b"") > _LENGTH:
            return digest[:_LENGTH], *arguments[1:]
    elif _SHUFFLING.fullmatch(name):  # Its id comes from Dask's keys.
        spec = vars(getattr(task, "spec", task.func)) | {"id": None, "disk": None}
        values = map(_literal, arguments)
        return spec, *(v for v in values if not (type(v) is str and _SHUFFLE_ID.fullmatch(v)))
    return arguments


def _is_within_bounds(index: Any) -> bool:
    """Whether this is the index of one chunk, which a fused task gets by reference."""
    if isinstance(index, TaskRef | Alias):
        return True
    parts = _literal(index)
    if type(parts) is not tuple or not all(type(each) is slice for each in parts):
        return False
    return all(type(end) is int and end >= 0 for each in parts for end in (each.start, each.stop))


def _referred_to(hasher: Hasher, value: Any) -> bytes | None:
    if isinstance(value, TaskRef | Alias):
        return hasher.references.get(value.target if isinstance(value, Alias) else value.key)
    return None


def _add_fused(
    hasher: Hasher, tasks: dict[Key, Any], output: Key, keys: tuple[Key, ...], *values: Any
) -> None:
    """The keys inside a fused task, and the order of its inputs, differ from run to run."""
    inside = {
        key: (hasher.is_exact and _referred_to(hasher, value)) or hasher.digest_apart(value)
        for key, value in zip(keys, values, strict=True)
    }
    outside, hasher.references = hasher.references, inside
    try:
        for key, task in upstream(tasks, [output]).items():
            inside[key] = hasher.digest_apart(task)
    finally:
        hasher.references = outside
    hasher.tag("subgraph")
    hasher.add_digests(inside[output])


def _add_data(hasher: Hasher, node: Any) -> None:
    hasher.tag("data")
    hasher.add(node.value)


def _add_reference(hasher: Hasher, reference: Any) -> None:
    key = reference.target if isinstance(reference, Alias) else reference.key
    if key in hasher.references:
        hasher.add_digests(hasher.references[key])
    else:
        hasher.tag(f"key {key!r}")


def _literal(value: Any) -> Any:
    """Dask wraps the dicts among a task's arguments in tasks that build them."""
    if isinstance(value, Dict):
        return dict(zip(value.args[::2], map(_literal, value.args[1::2]), strict=True))
    return value.value if isinstance(value, DataNode) else value


def _add_method_caller(hasher: Hasher, caller: Any) -> None:
    objects.add_object(hasher, caller)
    if hasher.is_exact:
        functions.add_extensions_of_libraries(hasher, {caller.method})


def _add_step(hasher: Hasher, step: Any) -> None:
    # Where a step may move, and whether it asks to be cached, does not change what it returns.
    if step.forbids_caching:
        hasher.note("forbidding", step.forbids_caching)
        if hasher.is_exact:  # An entry from before it said so must not be found.
            hasher.tag("forbids caching")
    objects.add_set_on_wrapper(hasher, step)
    if step.inputs is None:
        hasher.add(step.__wrapped__)
    else:  # An entry from before they were declared has no record of them.
        hasher.add_under(Declared(), step.__wrapped__)
        hasher.add_under(Declared(), ("inputs", step.inputs))


def _add_hybrid(hasher: Hasher, hybrid: Any) -> None:
    cpu, gpu, *settings, load = hybrid.parts()
    hasher.tag("hybrid")
    hasher.add(cpu)
    hasher.add_quietly(settings)
    objects.add_set_on_wrapper(hasher, hybrid)
    if isinstance(gpu, str):
        # It is never imported here, since it is named precisely so that a CPU node need not.
        hasher.tag(gpu)
        functions.add_source(
            hasher, gpu.partition(":")[0] if ":" in gpu else gpu.rpartition(".")[0]
        )
    elif gpu is not None:
        try:
            body = hybrid.gpu_body
        except Exception:  # Importing can raise anything.
            body = "a GPU body that cannot run in this process"
        hasher.add(body)
    if load is not None:
        hasher.add(load)
        hasher.note("setups", hybrid.setup)


def _refuse_cached(hasher: Hasher, task: Any) -> None:
    raise UnhashableError(
        "its input is a cached result that was since optimized or converted, as by to_delayed;"
        " cache only one of the two"
    )


# Stored data


def _add_filesystem(hasher: Hasher, filesystem: Any) -> None:
    base, root = _describe(hasher, filesystem, "")
    if base is not None and not root:
        hasher.note("filesystems", base)


def _add_open_file(hasher: Hasher, file: Any) -> None:
    hasher.add(type(file))
    hasher.tag(f"{file.mode} {file.compression} {file.encoding} {file.errors} {file.newline!r}")
    _add_place(hasher, file.fs, file.path)


def _add_remote_file(hasher: Hasher, file: Any) -> None:
    hasher.add((type(file), file.tell()))
    _add_place(hasher, file.fs, file.path)


def _add_mapper(hasher: Hasher, mapper: Any) -> None:
    hasher.add(type(mapper))
    _add_place(hasher, mapper.fs, mapper.root, None)


def _add_universal_path(hasher: Hasher, path: Any) -> None:
    hasher.add(type(path))
    _add_place(hasher, path.fs, path.path, None)


def _add_zarr_node(hasher: Hasher, node: Any) -> None:
    """An array or a group. Its metadata is in the object, and is not read again."""
    hasher.add(type(node))
    hasher.add_quietly((node.metadata.to_dict(), getattr(node, "order", None)))
    _add_zarr_store(hasher, node.store_path.store, node.store_path.path)
    if hasattr(node, "shape"):
        name = os.path.basename(redact(str(node.store_path)).rstrip("/"))
        hasher.note("shapes", (f"the shape of the zarr array {name}", node.shape))


def _add_unsized_zarr_array(hasher: Hasher, array: Any) -> None:
    metadata = array.metadata.to_dict() | {"shape": array.ndim}
    hasher.add_quietly((type(array), metadata, array.order))
    _add_zarr_store(hasher, array.store_path.store, array.store_path.path)


def _add_unsized_selection(hasher: Hasher, lazy: Any) -> None:
    """xarray's wrapper of an array, which mostly selects all of it."""
    hasher.add((type(lazy), lazy.array))
    if not all(isinstance(each, slice) and each == slice(None) for each in lazy.key.tuple):
        hasher.add((lazy.key, lazy.array.shape))


def _add_parquet_reader(hasher: Hasher, reader: Any) -> None:
    """Dask's holds the values of all partition folders, which matter only if they are read."""
    partitions = reader.common_kwargs.get("partitions") if hasher.is_exact else None
    if partitions and reader.columns is not None:
        wanted = [*reader.columns, *(reader.index or ())]
        if not any(each.name in wanted for each in partitions):
            kinds = [(each.name, str(each.keys.dtype)) for each in partitions]  # for the filters
            reader = copy.copy(reader)
            reader.common_kwargs = reader.common_kwargs | {"partitions": kinds}
            reader.meta = reader.meta[reader.columns]
    objects.add_object(hasher, reader)


def _add_zarr_path(hasher: Hasher, path: Any) -> None:
    _add_zarr_store(hasher, path.store, path.path)


def _add_zarr_store(hasher: Hasher, store: Any, inside: str = "") -> None:
    from zarr import config, storage

    # zarr's own pipeline reads through Python, so each task records just the chunks that it needs.
    is_native = not config.get("codec_pipeline.path").startswith("zarr.")
    field = "folders" if is_native else None
    hasher.add(type(store))
    hasher.tag(inside)
    if isinstance(store, storage.WrapperStore):
        _add_zarr_store(hasher, store._store, inside)
    elif isinstance(store, storage.LocalStore):
        _add_place(hasher, None, str(store.root / inside), field)
    elif isinstance(store, storage.FsspecStore):
        _add_place(hasher, store.fs, f"{store.path}/{inside}".rstrip("/"), field)
    elif isinstance(store, storage.ZipStore):
        _add_place(hasher, None, str(store.path))
    elif isinstance(store, storage.MemoryStore):
        held = store._store_dict
        for key in [inside] if inside in held else sorted(k for k in held if k.startswith(inside)):
            hasher.tag(key)
            hasher.raw(store._store_dict[key].to_bytes())
    else:
        raise UnhashableError(
            f"the chunks in a {kind_of(store)} have no version to check; open the array by its"
            " path or URL"
        )


def _add_hdf5(hasher: Hasher, node: Any) -> None:
    file = node.file
    if file.driver != "sec2" or file.mode != "r":
        raise UnhashableError(
            "an HDF5 file is open for writing, in memory or through a file object, so its version"
            " on disk may not be what is read; open it by path with mode='r'"
        )
    # The name is as it was given, perhaps in another working directory.
    opened, path = os.fstat(file.id.get_vfd_handle()), os.path.abspath(file.filename)
    if not os.path.exists(path) or not os.path.samestat(opened, os.stat(path)):
        raise UnhashableError(f"{path} is no longer the file that was opened; open it again")
    _add_reader(hasher, type(node))
    hasher.tag(str(node.name))
    _add_place(hasher, None, path)
    for other in _other_hdf5_files(node):
        _add_place(hasher, None, other)
        _add_place(hasher, None, os.path.join(os.path.dirname(path), other))


def _other_hdf5_files(node: Any) -> list[str]:
    import h5py

    if isinstance(node, h5py.Dataset):
        sources = [each.file_name for each in node.virtual_sources()] if node.is_virtual else []
        return [name for name in [*sources, *(e[0] for e in node.external or ())] if name != "."]
    found: list[str] = []

    def visit(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            found.append(link.filename)
        elif isinstance(link, h5py.HardLink) and isinstance(node[name], h5py.Dataset):
            found.extend(_other_hdf5_files(node[name]))

    node.visititems_links(visit)
    return found


def _add_h5netcdf_variable(hasher: Hasher, variable: Any) -> None:
    _add_reader(hasher, (type(variable), variable._h5ds))


def _add_netcdf4_variable(hasher: Hasher, variable: Any) -> None:
    group = variable.group()
    _add_reader(hasher, type(variable))
    hasher.tag(f"{group.path} {variable.name} {variable.mask} {variable.scale}")
    hasher.add(group.filepath())
    hasher.note("handles", (None, group.filepath()))


def _add_file_manager(hasher: Hasher, manager: Any) -> None:
    """xarray's recipe for opening a file, without the random id that it pickles."""
    if manager._mode in ("w", "a", "r+"):
        raise UnhashableError("a netCDF file is open for writing; open it with mode='r'")
    _add_reader(hasher, (type(manager), manager._opener, manager._args, manager._kwargs))
    for path in manager._args[:1]:
        if isinstance(path, str) and os.path.isfile(path):
            hasher.note("handles", (None, path))


def _add_xarray_zarr(hasher: Hasher, wrapper: Any) -> None:
    hasher.add((type(wrapper), wrapper.get_array()))


def _add_arrow_filesystem(hasher: Hasher, filesystem: Any) -> None:
    if filesystem.type_name in ("local", "subtree") or filesystem.type_name.startswith("py::"):
        objects.add_object(hasher, filesystem)
    else:
        raise UnhashableError(
            f"files on pyarrow's {type(filesystem).__name__} have no version to check; read them"
            " through fsspec"
        )


def _add_reader(hasher: Hasher, reader: Any) -> None:
    """Add a native reader that needs no ``inputs=``, since the files behind it are noted."""
    hasher.add_under(Declared(), reader)


def _add_place(hasher: Hasher, filesystem: Any, path: str, field: str | None = "handles") -> None:
    """Add a path, and note it in that field of the `Mentions`. None: its reads are recorded."""
    if filesystem is not None:
        filesystem, path = _describe(hasher, filesystem, path)
    hasher.tag(path)
    if field:
        hasher.note(field, (filesystem, path))


def _describe(hasher: Hasher, filesystem: Any, path: str) -> tuple[Any, str]:
    """Add a filesystem's settings, and return the place whose version is that of `path`."""
    hasher.add(type(filesystem))
    hasher.tag(path)
    base, path = filesystems.underlying(filesystem, path)
    if base is not None:
        identity, essential = filesystems.remember(base), filesystems.essential_options
        loose = essential(base), [*map(essential, base.storage_args)]
        hasher.tag(identity if hasher.is_exact else repr(loose))
    return base, path


_RULES: dict[str, Rule | Inline] = {
    "dask.Task": Inline(_add_task),
    "dask.DataNode": Inline(_add_data),
    "dask.Alias": Inline(_add_reference),
    "dask.TaskRef": Inline(_add_reference),
    "dask.methodcaller": _add_method_caller,
    "dask_hybrid.Step": Inline(_add_step),
    "dask_hybrid.Hybrid": _add_hybrid,
    "dask_hybrid.CachedTask": _refuse_cached,
    "dask_hybrid.Recipe": _refuse_cached,
    "pyarrow.FileSystem": _add_arrow_filesystem,
    "fsspec.AbstractFileSystem": _add_filesystem,
    "fsspec.AbstractBufferedFile": _add_remote_file,
    "fsspec.LocalFileOpener": _add_remote_file,
    "fsspec.OpenFile": _add_open_file,
    "fsspec.OpenFiles": objects.add_sequence,
    "fsspec.FSMap": _add_mapper,
    "upath.UPath": _add_universal_path,
    "zarr.Store": _add_zarr_store,
    "zarr.StorePath": _add_zarr_path,
    **dict.fromkeys(
        ("zarr.Array", "zarr.AsyncArray", "zarr.Group", "zarr.AsyncGroup"), _add_zarr_node
    ),
    "h5py.Dataset": _add_hdf5,
    "h5py.Group": _add_hdf5,
    "h5netcdf.BaseVariable": _add_h5netcdf_variable,
    "netCDF4.Variable": _add_netcdf4_variable,
    "xarray.CachingFileManager": _add_file_manager,
    "xarray.PickleableFileManager": _add_file_manager,
    "xarray.ZarrArrayWrapper": _add_xarray_zarr,
    "dask.ParquetFunctionWrapper": _add_parquet_reader,
}
#: For an array of which only a slice within its bounds is read, so that an append changes nothing.
_UNSIZED_RULES: dict[str, Rule] = {
    "zarr.Array": _add_unsized_zarr_array,
    "xarray.LazilyIndexedArray": _add_unsized_selection,
}
#: The rules of `dask_hybrid.core.hashing`, with those for tasks, steps and stored data.
rule_for: Callable[[type], Rule | Inline] = lru_cache(256)(partial(objects.rule_for, more=_RULES))
_unsized_rule_for = partial(objects.rule_for, more=_RULES | _UNSIZED_RULES)
