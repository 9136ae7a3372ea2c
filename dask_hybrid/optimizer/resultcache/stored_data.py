"""The hasher's rules for objects that stand for stored data: filesystems, zarr, HDF5 and netCDF.

Such an object counts by where its data is. If it reads out of Python's sight, or through a file
that is already open, its files are noted too.
"""

from __future__ import annotations

import copy
import os
from typing import Any

from dask_hybrid.core.hashing import objects
from dask_hybrid.core.hashing.errors import UnhashableError, kind_of
from dask_hybrid.core.hashing.hasher import Hasher, Rule
from dask_hybrid.core.hashing.mentions import Declared
from dask_hybrid.optimizer.resultcache import filesystems


def add_filesystem(hasher: Hasher, filesystem: Any) -> None:
    base, root = _describe(hasher, filesystem, "")
    if base is not None and not root:
        hasher.note("filesystems", base)


def add_open_file(hasher: Hasher, file: Any) -> None:
    hasher.add(type(file))
    hasher.tag(f"{file.mode} {file.compression} {file.encoding} {file.errors} {file.newline!r}")
    _add_place(hasher, file.fs, file.path)


def add_remote_file(hasher: Hasher, file: Any) -> None:
    hasher.add((type(file), file.tell()))
    _add_place(hasher, file.fs, file.path)


def add_mapper(hasher: Hasher, mapper: Any) -> None:
    hasher.add(type(mapper))
    _add_place(hasher, mapper.fs, mapper.root, None)


def add_universal_path(hasher: Hasher, path: Any) -> None:
    hasher.add(type(path))
    _add_place(hasher, path.fs, path.path, None)


def add_zarr_node(hasher: Hasher, node: Any) -> None:
    """An array or a group. Its metadata is in the object, and is not read again."""
    hasher.add(type(node))
    hasher.add_quietly((node.metadata.to_dict(), getattr(node, "order", None)))
    add_zarr_store(hasher, node.store_path.store, node.store_path.path)


def add_unsized_zarr_array(hasher: Hasher, array: Any) -> None:
    metadata = array.metadata.to_dict() | {"shape": array.ndim}
    hasher.add_quietly((type(array), metadata, array.order))
    add_zarr_store(hasher, array.store_path.store, array.store_path.path)


def add_unsized_selection(hasher: Hasher, lazy: Any) -> None:
    """xarray's wrapper of an array, which mostly selects all of it."""
    hasher.add((type(lazy), lazy.array))
    if not all(isinstance(each, slice) and each == slice(None) for each in lazy.key.tuple):
        hasher.add((lazy.key, lazy.array.shape))


def add_parquet_reader(hasher: Hasher, reader: Any) -> None:
    """Dask's holds the values of all partition folders, which matter only if they are read."""
    partitions = reader.common_kwargs.get("partitions") if hasher.is_exact else None
    if partitions and reader.columns is not None:
        wanted = [*reader.columns, *(reader.index or ())]
        filters = str(reader.common_kwargs.get("filters"))
        if not any(each.name in wanted or each.name in filters for each in partitions):
            reader = copy.copy(reader)
            reader.common_kwargs = reader.common_kwargs | {"partitions": len(partitions)}
            reader.meta = reader.meta[reader.columns]
    objects.add_object(hasher, reader)


def add_zarr_path(hasher: Hasher, path: Any) -> None:
    add_zarr_store(hasher, path.store, path.path)


def add_zarr_store(hasher: Hasher, store: Any, inside: str = "") -> None:
    from zarr import config, storage

    # zarr's own pipeline reads through Python, so each task records just the chunks that it needs.
    is_native = not config.get("codec_pipeline.path").startswith("zarr.")
    field = "folders" if is_native else None
    hasher.add(type(store))
    hasher.tag(inside)
    if isinstance(store, storage.WrapperStore):
        add_zarr_store(hasher, store._store, inside)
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


def add_hdf5(hasher: Hasher, node: Any) -> None:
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


def add_h5netcdf_variable(hasher: Hasher, variable: Any) -> None:
    _add_reader(hasher, (type(variable), variable._h5ds))


def add_netcdf4_variable(hasher: Hasher, variable: Any) -> None:
    group = variable.group()
    _add_reader(hasher, type(variable))
    hasher.tag(f"{group.path} {variable.name} {variable.mask} {variable.scale}")
    hasher.add(group.filepath())
    hasher.note("handles", (None, group.filepath()))


def add_file_manager(hasher: Hasher, manager: Any) -> None:
    """xarray's recipe for opening a file, without the random id that it pickles."""
    if manager._mode in ("w", "a", "r+"):
        raise UnhashableError("a netCDF file is open for writing; open it with mode='r'")
    _add_reader(hasher, (type(manager), manager._opener, manager._args, manager._kwargs))
    for path in manager._args[:1]:
        if isinstance(path, str) and os.path.isfile(path):
            hasher.note("handles", (None, path))


def add_xarray_zarr(hasher: Hasher, wrapper: Any) -> None:
    hasher.add((type(wrapper), wrapper.get_array()))


def add_arrow_filesystem(hasher: Hasher, filesystem: Any) -> None:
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


RULES: dict[str, Rule] = {
    "pyarrow.FileSystem": add_arrow_filesystem,
    "fsspec.AbstractFileSystem": add_filesystem,
    "fsspec.AbstractBufferedFile": add_remote_file,
    "fsspec.LocalFileOpener": add_remote_file,
    "fsspec.OpenFile": add_open_file,
    "fsspec.OpenFiles": objects.add_sequence,
    "fsspec.FSMap": add_mapper,
    "upath.UPath": add_universal_path,
    "zarr.Store": add_zarr_store,
    "zarr.StorePath": add_zarr_path,
    **dict.fromkeys(
        ("zarr.Array", "zarr.AsyncArray", "zarr.Group", "zarr.AsyncGroup"), add_zarr_node
    ),
    "h5py.Dataset": add_hdf5,
    "h5py.Group": add_hdf5,
    "h5netcdf.BaseVariable": add_h5netcdf_variable,
    "netCDF4.Variable": add_netcdf4_variable,
    "xarray.CachingFileManager": add_file_manager,
    "xarray.PickleableFileManager": add_file_manager,
    "xarray.ZarrArrayWrapper": add_xarray_zarr,
    "dask.ParquetFunctionWrapper": add_parquet_reader,
}
#: For an array of which only a slice within its bounds is read, so that an append changes nothing.
UNSIZED_RULES: dict[str, Rule] = {
    "zarr.Array": add_unsized_zarr_array,
    "xarray.LazilyIndexedArray": add_unsized_selection,
}
