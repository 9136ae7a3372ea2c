"""The user's file as points, and the result written back in the same form."""

from __future__ import annotations

import bz2
import csv
import gzip
import lzma
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from dask_hybrid.demo.errors import Refusal
from dask_hybrid.demo.tables import read_table
from dask_hybrid.display.formatting import abridged, counted

LARGEST = 1e140  # sums of squares beyond this overflow
FORMATS = "Give a .npy file, a CSV of numbers, or a photograph."
_COMPRESSED: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh9": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_PHOTOGRAPHS = b"\x89PNG", b"\xff\xd8"
_OTHERS = {
    b"PK\x03\x04": "a zip archive, such as .npz or .xlsx. Save an array as .npy, or a sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1": "a Parquet file. Save its numbers as CSV or .npy",
    b"\x89HDF": "an HDF5 or netCDF file. Save one array as .npy",
    b"%PDF": "a PDF document. Export its table as CSV, or a page as PNG",
}


@dataclass
class Data:
    stem: str
    points: np.ndarray  # a row each, all finite
    columns: Sequence[str]
    description: str
    notes: list[str]
    # Given the path without its suffix, the centres and the labels; it returns the whole path.
    write_labels: Callable[[str, np.ndarray, np.ndarray], str]

    def write(self, folder: Path, centres: np.ndarray, labels: np.ndarray) -> list[Path]:
        """Both names are longer than the input's, so neither can replace it."""
        path = folder / f"{self.stem}-centres.csv"
        sizes = np.bincount(labels, minlength=len(centres)).tolist()
        with path.open("w", newline="", encoding="utf-8") as file:
            rows = ([i, sizes[i], *centre] for i, centre in enumerate(centres.tolist()))
            csv.writer(file).writerows([["cluster", "points", *self.columns], *rows])
        return [path, Path(self.write_labels(f"{folder / self.stem}-clustered", centres, labels))]


def read(path: Path) -> Data:
    """The kind of file is told from its content, not from its name."""
    try:
        data = _read(path)
        if not len(data.points):
            raise Refusal("it has no complete row of numbers.")
        if max(abs(float(data.points.min())), abs(float(data.points.max()))) > LARGEST:
            raise Refusal(
                f"it has values beyond {LARGEST:g}, whose squares overflow. Rescale them."
            )
    except FileNotFoundError:
        raise Refusal(f"Cannot read {path}: there is no such file.") from None
    except IsADirectoryError:
        raise Refusal(f"Cannot read {path}: it is a folder. {FORMATS}") from None
    except (Refusal, OSError) as error:
        raise Refusal(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    return data


def _read(path: Path) -> Data:
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe can be read only once
        return _table(path, path.read_bytes())
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise Refusal("it is empty.")
    if start.startswith(b"\x93NUMPY"):
        return _array(path)
    for magic, what in _OTHERS.items():
        if start.startswith(magic):
            raise Refusal(f"it is {what}.")
    if start[4:8] == b"ftyp" and start[8:12] in (b"heic", b"heix", b"hevc"):
        raise Refusal("it is a HEIC photograph, which Pillow cannot open. Export it as JPEG.")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        raise Refusal("despite its name it is not a .npy file. Write it with numpy.save.")
    # Some image formats are told by their first two letters, which a table's header may share.
    if suffix not in (".csv", ".tsv") or start.startswith(_PHOTOGRAPHS):
        try:
            return _photograph(path)
        except Refusal:
            if suffix in Image.registered_extensions() or start.startswith(_PHOTOGRAPHS):
                raise
    return _table(path, path.read_bytes())


def _array(path: Path) -> Data:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy's parser of the header raises many kinds
        if "Python objects" in str(error):
            raise Refusal(
                "it holds Python objects, not numbers. Save it with dtype=float."
            ) from None
        raise Refusal(f"it is damaged or cut short ({error}). Save it again.") from None
    if not array.size or not array.ndim:
        raise Refusal(f"its array has the shape {array.shape}, so there are no points.")
    notes: list[str] = []
    if names := array.dtype.names:
        columns = [name for name in names if array.dtype[name].kind in "biuf"]
        if not columns:
            raise Refusal(f"none of its fields ({', '.join(names)}) is a number.")
        if others := [name for name in names if name not in columns]:
            notes.append(f"Left out, as they are not numbers: {', '.join(others)}.")
        shape, array = array.shape, np.stack([array[name] for name in columns], axis=-1)
    elif array.dtype.kind in "biuf":
        shape = array.shape[:-1] or array.shape
        columns = [f"x{i}" for i in range(array.shape[-1] if array.ndim > 1 else 1)]
        if array.ndim > 2:
            notes.append(f"Its shape is {array.shape}; the last axis is taken as the coordinates.")
    else:
        raise Refusal(f"its values are {array.dtype}, not real numbers. Convert them to float.")
    points = np.asarray(array).reshape(-1, len(columns))
    if points.dtype.itemsize > 8:
        with np.errstate(over="ignore"):
            points = points.astype(np.float64)
    kept = np.isfinite(points).all(axis=1)
    if not kept.all():
        points = points[kept]
        notes.append(
            f"Left out for NaN or infinity, as cluster -1: {counted((~kept).sum(), 'row')}."
        )

    def write(name: str, centres: np.ndarray, labels: np.ndarray) -> str:
        np.save(f"{name}.npy", _spread(labels, kept).reshape(shape))
        return f"{name}.npy"

    return Data(path.stem, points, columns, _describe(path, points), notes, write)


def _photograph(path: Path) -> Data:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
            notes = ["Only its first frame is used."] * getattr(opened, "is_animated", False)
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # Pillow would clip, not scale, to 8 bits
                grey = np.asarray(image, dtype=np.float64)
                grey = np.nan_to_num(
                    grey - np.nanmin(grey, initial=np.inf, where=np.isfinite(grey)),
                    posinf=0,
                    neginf=0,
                )
                image = Image.fromarray((grey * (255 / (grey.max() or 1))).round().astype(np.uint8))
                notes.append("Its range of greys is scaled to 8 bits.")
            pixels = np.asarray(image.convert("RGBA"))
    except UnidentifiedImageError:
        raise Refusal(f"it is not an image that Pillow can open. {FORMATS}") from None
    except Image.DecompressionBombError:
        raise Refusal("the image has too many pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Refusal(f"the image is damaged or cut short ({error}). Save it again.") from None
    visible = pixels[..., 3] > 0
    if not visible.any():
        raise Refusal("the image is wholly transparent.")

    def write(name: str, centres: np.ndarray, labels: np.ndarray) -> str:
        result = pixels.copy()
        result[visible, :3] = centres.round().astype(np.uint8)[labels]
        opaque = (pixels[..., 3] == 255).all()
        Image.fromarray(result[..., :3] if opaque else result).save(f"{name}.png")
        return f"{name}.png"

    height, width = visible.shape
    what = f"the colours of {path.name}: {width} x {height} pixels"
    return Data(path.stem, pixels[visible][:, :3], ("red", "green", "blue"), what, notes, write)


def _table(path: Path, content: bytes) -> Data:
    stem = path.stem
    for magic, decompress in _COMPRESSED.items():
        if content.startswith(magic):
            try:
                content, stem = decompress(content), Path(stem).stem
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise Refusal(f"it is compressed, and damaged or cut short ({error}).") from None
    found = read_table(content)
    kept = np.isfinite(found.numbers).all(axis=1)
    if not kept.all():
        lines = [str(line) for line, keep in zip(found.lines, kept, strict=True) if not keep]
        found.notes.append(
            f"Left out for a missing value, as cluster -1: {counted(len(lines), 'row')} "
            f"(line {abridged(lines)})."
        )

    def write(name: str, centres: np.ndarray, labels: np.ndarray) -> str:
        with open(f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=found.delimiter)
            writer.writerow([*found.header, "cluster"])
            every = _spread(labels, kept).tolist()
            writer.writerows([*row, label] for row, label in zip(found.rows, every, strict=True))
        return f"{name}.csv"

    points = found.numbers[kept]
    names = f" ({abridged(found.columns)})"
    return Data(stem, points, found.columns, _describe(path, points) + names, found.notes, write)


def _describe(path: Path, points: np.ndarray) -> str:
    rows, columns = points.shape
    return f"{path.name}: {counted(rows, 'point')} with {counted(columns, 'coordinate')}"


def _spread(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    every = np.full(len(kept), -1, np.int32)
    every[kept] = labels
    return every
