"""`DeviceArray`, which stands for a NumPy array whose values are on the GPU.

It passes between hybrid calls and through Dask's slicing and joining. Users' code never sees one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dask_hybrid.devices.containers import convert
from dask_hybrid.devices.libraries import Library
from dask_hybrid.devices.transfers import Link

_BASIC_INDICES = (int, np.integer, slice, type(None), type(Ellipsis))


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
        self.nbytes = library.nbytes(array)
        self.footprint = self.nbytes if footprint is None else footprint
        if self.footprint < self.nbytes:  # a reshape may have copied it
            self.footprint = max(self.footprint, _span(array))
        self.on_download: Callable[[], None] | None = None
        self.host: Any = None
        self._lock = threading.Lock()

    def to_host(self, *, may_pin: bool = True) -> Any:
        """Its values as NumPy has them. It is downloaded once."""
        with self._lock:
            if self.host is None:
                self.host = self._download(may_pin)
                if self.on_download:
                    self.on_download()
            return self.host

    def _download(self, may_pin: bool) -> Any:
        if self.nbytes <= self.footprint:
            return self.link.download(self.library, self.array, may_pin=may_pin)
        # Written out, windows could be hundreds of times as large, so the host gets a view too.
        ascending = tuple(slice(None, None, -1 if s < 0 else 1) for s in self.array.strides)
        array = self.array[ascending]
        memory = self.library.flat_view(array, _span(array) // array.itemsize)
        host = self.link.download(self.library, memory, may_pin=may_pin)
        return as_strided(host, array.shape, array.strides, writeable=False)[ascending]

    def detached(self) -> DeviceArray:
        """The same values, without a host copy, and without keeping a far larger base alive.

        Its download needs no device memory, which may be short just then.
        """
        is_compact = 2 * self.nbytes >= self.footprint and self.library.is_contiguous(self.array)
        if is_compact or self.footprint < self.nbytes:
            return self._view(self.array)
        with self.library.stream():
            return DeviceArray(self.library.copy(self.array), self.library, self.link)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def ndim(self) -> int:
        return self.array.ndim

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
        return self._view(selected)

    def reshape(self, *shape: Any) -> DeviceArray:
        if not (reshaped := self.array.reshape(*shape)).ndim:
            raise TypeError("An array without dimensions does not stay on the device")
        return self._view(reshaped)

    def transpose(self, axes: Sequence[int] | None = None) -> DeviceArray:
        axes = range(self.ndim)[::-1] if axes is None else axes
        return self._view(self.library.transpose(self.array, tuple(axes)))

    def broadcast_to(self, shape: tuple[int, ...]) -> DeviceArray:
        return self._view(np.broadcast_to(self.array, shape))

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
        return DeviceArray(library.concatenate(arrays, axis), library, self.link)

    def _view(self, array: Any) -> DeviceArray:
        return DeviceArray(array, self.library, self.link, self.footprint)


def _span(array: Any) -> int:
    """The bytes from an array's lowest address to its highest."""
    steps = zip(array.shape, array.strides, strict=True)
    return array.itemsize + sum((length - 1) * abs(stride) for length, stride in steps)


def downloaded(value: Any) -> Any:
    """`value` with each `DeviceArray` in it replaced by its NumPy array."""
    return convert(value, _host_leaf, drain=False)


def _host_leaf(leaf: Any) -> Any:
    return leaf.to_host() if isinstance(leaf, DeviceArray) else leaf
