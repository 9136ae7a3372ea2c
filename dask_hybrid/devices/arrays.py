"""`DeviceArray`, which stands for a NumPy array whose values are on the GPU, and the `Link` there.

It passes between hybrid calls and through Dask's slicing and joining. Users' code never sees one.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import numpy as np

from dask_hybrid.devices import libraries
from dask_hybrid.devices.containers import convert, leaves
from dask_hybrid.devices.current import note
from dask_hybrid.devices.errors import is_out_of_memory
from dask_hybrid.devices.libraries import Library, is_numeric

PINNED_FROM = 2**20  # bytes; a smaller copy is not faster through pinned memory
_BASIC_INDICES = (int, np.integer, slice, type(None), type(Ellipsis))


class Link:
    """Copies between the host and one GPU, counted and timed. Each has ended when it returns.

    Through pinned memory they are about twice as fast. The system cannot swap that, so the buffers
    in use and those that the libraries keep for reuse take at most `pinned_limit` bytes together.
    """

    def __init__(self, pinned_limit: int) -> None:
        self.totals: Counter[str] = Counter()  # upload_bytes, upload_seconds, download_bytes, ...
        self._pinned_limit = pinned_limit
        self._in_use = 0
        self._spare: Counter[tuple[Library, int]] = Counter()  # buffers, by their size
        self._lock = threading.RLock()  # a finalizer may run while its thread holds this

    def upload(self, library: Library, value: Any, *, aside: bool = True) -> Any:
        """`value` on the device, an array in C order.

        Once dropped, an upload made `aside` is overwritten by the next, whatever kernels are still
        queued. So it is not for users' code, and must be held until those that read it have ended.
        """
        started = perf_counter()
        if is_numeric(value) and (buffer := self._pinned(library, value.nbytes, 1)) is not None:
            staged = buffer.view(value.dtype.newbyteorder("=")).reshape(value.shape)
            staged[...] = value
            value = staged
        with library.streaming("uploads") if aside else nullcontext():
            moved = library.to_device(value)
        self._count("upload", library.nbytes(moved), started)
        return moved

    def download(self, library: Library, value: Any, *, may_pin: bool = False) -> Any:
        """A finished value on the host. Only a contiguous array `may_pin`."""
        started, nbytes = perf_counter(), library.nbytes(value)
        # Results may stay for long, and must leave room for uploads.
        buffer = self._pinned(library, nbytes, 1 / 2) if may_pin else None
        with library.streaming("downloads"):
            host = library.to_host(value, buffer)
        self._count("download", nbytes, started)
        return host

    def _pinned(self, library: Library, nbytes: int, share: float) -> np.ndarray | None:
        """A buffer, unless more than that `share` of the limit would then be in use."""
        if nbytes < PINNED_FROM or not library.has_arrays:
            return None
        size = 1 << (nbytes - 1).bit_length()
        with self._lock:
            if self._in_use + size > share * self._pinned_limit:
                return None
            spare = sum(each * count for (_, each), count in list(self._spare.items()))
            if self._spare[library, size]:
                self._spare[library, size] -= 1
            elif self._in_use + spare + size > self._pinned_limit:
                self._spare.clear()
                for each in libraries.active():
                    each.free_pinned()
            buffer = library.pinned(nbytes)
            self._in_use += size
        weakref.finalize(buffer, self._unpinned, library, size)
        return buffer

    def _unpinned(self, library: Library, size: int) -> None:
        with self._lock:
            self._in_use -= size
            self._spare[library, size] += 1

    def _count(self, direction: str, nbytes: int, started: float) -> None:
        amounts = {f"{direction}_bytes": nbytes, f"{direction}_seconds": perf_counter() - started}
        with self._lock:
            self.totals.update(amounts)
        note(**amounts)


class DeviceArray:
    """A finished array on the device, which nothing writes into.

    It has only NumPy's operations that move values, which give the same bits on either device.
    Anything else raises, and the caller then works on the host.

    Attributes
    ----------
    footprint
        The device memory that it keeps alive, which for a view is that of its base. It is less
        than `nbytes` for sliding windows and broadcasts, whose elements share memory.
    on_download
        Called once it has a copy on the host.
    """

    __array_ufunc__ = None

    def __init__(
        self, array: Any, library: Library, link: Link, footprint: int | None = None
    ) -> None:
        self.array = array
        self.library = library
        self.link = link
        self.shape, self.ndim = tuple(array.shape), len(array.shape)
        self.nbytes = library.nbytes(array)
        self.footprint = self.nbytes if footprint is None else footprint
        if self.footprint < self.nbytes:  # a reshape may have copied it
            self.footprint = max(self.footprint, self._span())
        self.on_download: Callable[[], None] | None = None
        self.host: Any = None
        self._lock = threading.Lock()

    def to_host(self, *, may_pin: bool = True) -> Any:
        """Its values as NumPy has them. It is downloaded once, and a full device is no obstacle."""
        with self._lock:
            if self.host is None:
                self.host = self.compacted()._download(may_pin)
                if self.on_download:
                    self.on_download()
            return self.host

    def _download(self, may_pin: bool) -> Any:
        library = self.library
        if library.is_contiguous(self.array):
            return self.link.download(library, self.array, may_pin=may_pin)
        # The device has no room to put it in order, or it has windows, which share their memory.
        span, strides = self._span(), library.strides(self.array)
        ascending = tuple(slice(None, None, -1 if step < 0 else 1) for step in strides)
        memory = library.flat_view(self.array[ascending], span // self.array.itemsize)
        flat = self.link.download(library, memory, may_pin=may_pin)
        host = np.ndarray(self.shape, flat.dtype, flat, strides=tuple(map(abs, strides)))[ascending]
        if span < self.nbytes:
            host.flags.writeable = False
        return host if span < self.nbytes else host.copy()

    def compacted(self) -> DeviceArray:
        """The same values with no host copy and, if there is room, in order and on their own."""
        is_compact = 2 * self.nbytes >= self.footprint and self.library.is_contiguous(self.array)
        if not is_compact and self.nbytes <= self.footprint:
            try:
                copy = self.library.move(self.library.copy, self.array)
                return DeviceArray(copy, self.library, self.link)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return self.view(self.array)

    def view(self, array: Any) -> DeviceArray:
        """`array`, which lies in the same memory."""
        return DeviceArray(array, self.library, self.link, self.footprint)

    def _span(self) -> int:
        """The bytes from its lowest address to its highest."""
        steps = zip(self.shape, self.library.strides(self.array), strict=True)
        return self.array.itemsize + sum((length - 1) * abs(stride) for length, stride in steps)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> bool:
        return bool(self.to_host())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_host())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError("A DeviceArray is downloaded only by its to_host()")

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        # A bool is an int, but NumPy reads it as a mask.
        if not all(isinstance(i, _BASIC_INDICES) and not isinstance(i, bool) for i in index):
            raise TypeError("Only basic indexing means the same on every device")
        selected = self.library.index(self.array, index)
        if not selected.ndim:
            raise TypeError("A single element is a NumPy scalar")
        return self.view(selected)

    def reshape(self, *shape: Any) -> DeviceArray:
        if not (reshaped := self.library.move(self.array.reshape, *shape)).ndim:
            raise TypeError("An array without dimensions does not stay on the device")
        return self.view(reshaped)

    def transpose(self, axes: Sequence[int] | None = None) -> DeviceArray:
        axes = range(self.ndim)[::-1] if axes is None else axes
        return self.view(self.library.transpose(self.array, tuple(axes)))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.concatenate:
            return self._concatenate(*args, **kwargs)
        if func is np.transpose:
            return self.transpose(*args[1:], **kwargs)
        return NotImplemented

    def _concatenate(self, parts: Sequence[Any], axis: int = 0) -> DeviceArray:
        library = self.library
        arrays = [
            part.array
            if isinstance(part, DeviceArray) and part.library is library
            else self.link.upload(library, np.asarray(downloaded(part)))
            for part in parts
        ]
        if any(array.dtype != self.dtype for array in arrays):
            raise TypeError("The libraries promote types differently")
        return DeviceArray(library.move(library.concatenate, arrays, axis), library, self.link)


def device_arrays_in(value: Any) -> list[DeviceArray]:
    if type(value) is DeviceArray:
        return [value]
    return [leaf for leaf in leaves(value) if type(leaf) is DeviceArray]


def map_device_arrays(value: Any, function: Callable[[DeviceArray], Any]) -> Any:
    """`value` with `function` applied to each `DeviceArray` in it."""
    return convert(value, lambda leaf: function(leaf) if type(leaf) is DeviceArray else leaf)


def downloaded(value: Any) -> Any:
    """`value` with each `DeviceArray` in it replaced by its NumPy array."""
    return map_device_arrays(value, DeviceArray.to_host)


def bytes_needed(arrays: Iterable[DeviceArray]) -> int:
    """The device memory that they take once they are `compacted`."""
    return sum([min(array.nbytes, array.footprint) for array in arrays])
