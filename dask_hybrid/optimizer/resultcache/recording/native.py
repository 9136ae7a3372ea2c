"""The signs that a step read something out of Python's sight.

One sign is a call of a known native reader, which the hooks report. The other is that the step's
thread read more bytes than the files in its record account for. A compiled library that is not
listed here may give neither sign, so its mere use widens the record.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from fnmatch import filter as matching
from functools import cache
from time import perf_counter
from types import CodeType
from typing import Any

from dask_hybrid.core.hashing import distributions

#: By module, the functions whose first argument is a file that they open natively. A class is
#: listed by its ``__init__`` if it has one in Python, which also catches an imported name.
READERS = {
    "av": "open",
    "cv2": "imread* VideoCapture",
    "cv2.dnn": "readNet*",
    "decord": "VideoReader.__init__",
    "h5py": "File.__init__",
    "lmdb": "open",
    "onnxruntime": "InferenceSession.__init__",
    "openslide": "OpenSlide.__init__",
    "osgeo.gdal": "Open OpenEx",
    "polars": "read_* scan_*",
    "pyarrow": "memory_map input_stream",
    "pyarrow.csv": "read_csv open_csv",
    "pyarrow.dataset": "dataset",
    "pyarrow.feather": "read_table",
    "pyarrow.ipc": "RecordBatchFileReader.__init__ RecordBatchStreamReader.__init__",
    "pyarrow.json": "read_json open_json",
    "pyarrow.orc": "ORCFile.__init__",
    "pyarrow.parquet": "ParquetFile.__init__ ParquetDataset.__init__",
    "pyogrio": "read_dataframe read_arrow",
    "rasterio": "open",
    "safetensors": "safe_open",
    "safetensors.numpy": "safe_open",
    "safetensors.torch": "safe_open",
    "SimpleITK": "ReadImage",
    "soundfile": "SoundFile.__init__",
    "torch": "from_file",
    "torchvision.io": "read_file",
    "torchvision.io.image": "read_file",
}
#: Compiled packages that read through Python, through `READERS`, or on the thread that calls them.
_TRANSPARENT = {name.partition(".")[0] for name in READERS} | {
    *("PIL", "aiohttp", "cupy", "cupyx", "cytoolz", "h5netcdf", "imagecodecs", "matplotlib"),
    *("ml_dtypes", "msgpack", "msgspec", "numba", "numcodecs", "numpy", "orjson", "pandas"),
    *("psutil", "pydantic", "pydantic_core", "regex", "scipy", "sentencepiece", "skimage"),
    *("sklearn", "tiktoken", "tokenizers", "ujson", "xxhash", "yaml", "zstandard"),
    *("dask", "dask_hybrid", "distributed", "fsspec", "toolz", "xarray", "zarr"),  # for Debian
}
# Python's own ways out of sight. What `linecache` reads is taken for code, and it keeps that.
_OPAQUE = frozenset({"ctypes", "_ctypes", "dbm", "linecache", "shelve"})
# A library's first call reads a little about the machine.
_NOISE = 1 << 16

_noisy_until: dict[CodeType | str, float] = {}  # by step, when its last call ended, if it was noisy


def may_read_unseen(modules: Iterable[str]) -> bool:
    """Whether one of these could map a file, or read it on a thread of its own, with no sign."""
    unlisted = (name for name in set(modules) if name.partition(".")[0] not in _TRANSPARENT)
    return any(n.partition(".")[0] in _OPAQUE or distributions.is_compiled(n) for n in unlisted)


def has_web_client(modules: Iterable[str]) -> bool:
    """Whether one of these makes requests without ``http.client``, on connections that it keeps."""
    return any(name.partition(".")[0] in ("aiohttp", "httpx", "pycurl") for name in modules)


def imported_readers() -> Iterator[tuple[Any, str, str]]:
    """Each reader whose module is loaded: what holds it, its name there, and its full name."""
    for name in READERS:
        module = sys.modules.get(name)
        if module and not getattr(module.__spec__, "_initializing", False):
            yield from _readers_in(module, name)


@cache
def _readers_in(module: Any, name: str) -> list[tuple[Any, str, str]]:
    found = []
    for pattern in READERS[name].split():
        first, _, method = pattern.partition(".")
        for each in matching(vars(module), first):
            owner = getattr(module, each) if method else module
            if (method or each) in vars(owner):
                found.append((owner, method or each, f"{name}.{each}"))
    return found


class ByteCounter:
    """Counts the bytes that this thread reads. It says 0 where Linux does not count them."""

    def __init__(self) -> None:
        self._left_out = 0  # which includes the answers to asking
        try:
            self._fd: int | None = os.open("/proc/thread-self/io", os.O_RDONLY)
        except OSError:
            self._fd = None

    def total(self) -> int:
        if self._fd is None:
            return 0
        answer = os.pread(self._fd, 512, 0)
        total = int(answer.split(None, 2)[1]) - self._left_out
        self._left_out += len(answer)
        return total

    def leave_out(self, count: int) -> None:
        self._left_out += count

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


def is_more_than_noise(step: CodeType | str, began: float, unexplained: float) -> bool:
    """Whether a call's unexplained bytes are many, or follow those of the step's previous call."""
    if unexplained <= 0:
        _noisy_until.pop(step, None)
        return False
    repeats = _noisy_until.setdefault(step, perf_counter()) < began
    return repeats or unexplained > _NOISE
