"""Objects that stand for stored data: filesystems, open files, zarr, HDF5 and netCDF."""

from __future__ import annotations

import os
import re
from typing import Any

from dask_hybrid.resultcache.fingerprint import objects, remote
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable, kind_of
from dask_hybrid.resultcache.fingerprint.walker import Walker

# Who asks, and how patiently, does not change what is read. Temporary keys change hourly.
_INCIDENTAL = re.compile(
    "key$|secret|token|passw|credential|auth|cookie|^loop$|^asynchronous$|^cache_storage$", re.I
)


def add_filesystem(walker: Walker, filesystem: Any) -> None:
    """A filesystem on its own: any string in the same fingerprint may be a path on it."""
    base, root = _describe(walker, filesystem, "")
    if base is not None and not root:
        walker.mentions.filesystems.append(base)
    elif root:
        walker.mentions.places.append((base, root))


def add_open_file(walker: Walker, file: Any) -> None:
    walker.add(type(file))
    walker.tag(f"{file.mode} {file.compression} {file.encoding} {file.errors} {file.newline!r}")
    _add_place(walker, file.fs, file.path)


def add_remote_file(walker: Walker, file: Any) -> None:
    walker.add((type(file), file.tell()))
    _add_place(walker, file.fs, file.path)


def add_mapper(walker: Walker, mapper: Any) -> None:
    walker.add(type(mapper))
    _add_place(walker, mapper.fs, mapper.root)


def add_universal_path(walker: Walker, path: Any) -> None:
    walker.add(type(path))
    _add_place(walker, path.fs, path.path)


def add_zarr_node(walker: Walker, node: Any) -> None:
    """An array or a group. Its folder is watched, not the whole store."""
    walker.add(type(node))
    walker.add_quietly((node.metadata.to_dict(), getattr(node, "order", None)))
    add_zarr_store(walker, node.store_path.store, node.store_path.path)


def add_zarr_chunks(walker: Walker, array: Any, keys: list[str]) -> None:
    """Watch some of an array's chunks. Its metadata is in the object, and is not read again."""
    for key in keys:
        add_zarr_store(walker, array.store, f"{array.path}/{key}".lstrip("/"))


def add_zarr_path(walker: Walker, path: Any) -> None:
    add_zarr_store(walker, path.store, path.path)


def add_zarr_store(walker: Walker, store: Any, inside: str = "") -> None:
    from zarr import storage

    walker.add(type(store))
    walker.tag(inside)
    if isinstance(store, storage.WrapperStore):
        add_zarr_store(walker, store._store, inside)
    elif isinstance(store, storage.LocalStore):
        _add_place(walker, None, str(store.root / inside))
    elif isinstance(store, storage.FsspecStore):
        _add_place(walker, store.fs, f"{store.path}/{inside}".rstrip("/"))
    elif isinstance(store, storage.ZipStore):
        _add_place(walker, None, str(store.path))
    elif isinstance(store, storage.MemoryStore):
        held = store._store_dict
        for key in [inside] if inside in held else sorted(k for k in held if k.startswith(inside)):
            walker.tag(key)
            walker.raw(store._store_dict[key].to_bytes())
    else:
        raise Unfingerprintable(
            f"the chunks in a {kind_of(store)} have no version to check; open the array by its"
            " path or URL"
        )


def add_hdf5(walker: Walker, node: Any) -> None:
    file = node.file
    if file.driver != "sec2" or file.mode != "r":
        raise Unfingerprintable(
            "an HDF5 file is open for writing, in memory or through a file object, so its version"
            " on disk may not be what is read; open it by path with mode='r'"
        )
    # The name is as it was given, perhaps in another working directory.
    opened, path = os.fstat(file.id.get_vfd_handle()), os.path.abspath(file.filename)
    if not os.path.exists(path) or not os.path.samestat(opened, os.stat(path)):
        raise Unfingerprintable(f"{path} is no longer the file that was opened; open it again")
    walker.add(type(node))
    walker.tag(str(node.name))
    _add_place(walker, None, path)
    for other in _other_hdf5_files(node):
        _add_place(walker, None, other)
        _add_place(walker, None, os.path.join(os.path.dirname(path), other))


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


def add_h5netcdf_variable(walker: Walker, variable: Any) -> None:
    walker.add((type(variable), variable._h5ds))


def add_netcdf4_variable(walker: Walker, variable: Any) -> None:
    group = variable.group()
    walker.add(type(variable))
    walker.tag(f"{group.path} {variable.name} {variable.mask} {variable.scale}")
    walker.add(group.filepath())


def add_file_manager(walker: Walker, manager: Any) -> None:
    """xarray's recipe for opening a file, without the random id that it pickles."""
    if manager._mode in ("w", "a", "r+"):
        raise Unfingerprintable("a netCDF file is open for writing; open it with mode='r'")
    walker.add((type(manager), manager._opener, manager._args, manager._kwargs))


def add_xarray_zarr(walker: Walker, wrapper: Any) -> None:
    walker.add((type(wrapper), wrapper.get_array()))


def add_arrow_filesystem(walker: Walker, filesystem: Any) -> None:
    if filesystem.type_name in ("local", "subtree") or filesystem.type_name.startswith("py::"):
        objects.add_object(walker, filesystem)
    else:
        raise Unfingerprintable(
            f"files on pyarrow's {type(filesystem).__name__} have no version to check; read them"
            " through fsspec"
        )


def _add_place(walker: Walker, filesystem: Any, path: str) -> None:
    if filesystem is not None:
        filesystem, path = _describe(walker, filesystem, path)
    walker.tag(path)
    walker.mentions.places.append((filesystem, path))


def _describe(walker: Walker, filesystem: Any, path: str) -> tuple[Any, str]:
    """Add a filesystem's settings, and return the place whose version is that of `path`."""
    walker.add(type(filesystem))
    walker.tag(path)
    base, path = remote.underlying(filesystem, path)
    if base is not None:
        walker.tag(repr((_essential(base), [*map(_essential, base.storage_args)])))
    return base, path


def _essential(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((k, _essential(v)) for k, v in value.items() if not _INCIDENTAL.search(k))
    if hasattr(value, "storage_options"):
        return kind_of(value), _essential(value.storage_options)
    return value if isinstance(value, str | int | float | None) else kind_of(value)
