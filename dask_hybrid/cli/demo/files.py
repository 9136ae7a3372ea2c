"""Reads the user's file as points for the demo, and writes the clusters back in the same form."""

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

from dask_hybrid.cli.demo import DemoError
from dask_hybrid.cli.demo.tables import read_table
from dask_hybrid.core.display import abridged, counted

MAX_VALUE = 1e140  # sums of squares beyond this overflow
FORMATS = "Give a .npy file, a CSV of numbers, or a photograph."
_COMPRESSED: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_PHOTOGRAPHS = b"\x89PNG", b"\xff\xd8"
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive, such as .npz or .xlsx. Save an array as .npy, or a sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1": "a Parquet file. Save its numbers as CSV or .npy",
    b"\x89HDF": "an HDF5 or netCDF file. Save one array as .npy",
    b"%PDF": "a PDF document. Export its table as CSV, or a page as PNG",
}


@dataclass
class InputPoints:
    """The points of a file, and what the demo says about them."""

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


def read_points(path: Path) -> InputPoints:
    """The kind of file is told from its content, not from its name."""
    try:
        data = _read(path)
        if not len(data.points):
            raise DemoError("it has no complete row of numbers.")
        if max(abs(float(data.points.min())), abs(float(data.points.max()))) > MAX_VALUE:
            raise DemoError(
                f"it has values beyond {MAX_VALUE:g}, whose squares overflow. Rescale them."
            )
    except FileNotFoundError:
        raise DemoError(f"Cannot read {path}: there is no such file.") from None
    except IsADirectoryError:
        raise DemoError(f"Cannot read {path}: it is a folder. {FORMATS}") from None
    except (DemoError, OSError) as error:
        raise DemoError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    return data


def _read(path: Path) -> InputPoints:
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe can be read only once
        return _read_csv(path, path.read_bytes())
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise DemoError("it is empty.")
    if start.startswith(b"\x93NUMPY"):
        return _read_array(path)
    for magic, what in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise DemoError(f"it is {what}.")
    if start[4:8] == b"ftyp" and start[8:12] in (b"heic", b"heix", b"hevc"):
        raise DemoError("it is a HEIC photograph, which Pillow cannot open. Export it as JPEG.")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        raise DemoError("despite its name it is not a .npy file. Write it with numpy.save.")
    # Some image formats are told by their first two letters, which a table's header may share.
    if suffix not in (".csv", ".tsv") or start.startswith(_PHOTOGRAPHS):
        try:
            return _read_photograph(path)
        except DemoError:
            if suffix in Image.registered_extensions() or start.startswith(_PHOTOGRAPHS):
                raise
    return _read_csv(path, path.read_bytes())


def _read_array(path: Path) -> InputPoints:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy's parser of the header raises many kinds
        if "Python objects" in str(error):
            raise DemoError(
                "it holds Python objects, not numbers. Save it with dtype=float."
            ) from None
        raise DemoError(f"it is damaged or cut short ({error}). Save it again.") from None
    if not array.size or not array.ndim:
        raise DemoError(f"its array has the shape {array.shape}, so there are no points.")
    notes: list[str] = []
    if names := array.dtype.names:
        columns = [name for name in names if array.dtype[name].kind in "biuf"]
        if not columns:
            raise DemoError(f"none of its fields ({', '.join(names)}) is a number.")
        if others := [name for name in names if name not in columns]:
            notes.append(f"Left out, as they are not numbers: {', '.join(others)}.")
        shape, array = array.shape, np.stack([array[name] for name in columns], axis=-1)
    elif array.dtype.kind in "biuf":
        shape = array.shape[:-1] or array.shape
        columns = [f"x{i}" for i in range(array.shape[-1] if array.ndim > 1 else 1)]
        if array.ndim > 2:
            notes.append(f"Its shape is {array.shape}; the last axis is taken as the coordinates.")
    else:
        raise DemoError(f"its values are {array.dtype}, not real numbers. Convert them to float.")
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
        np.save(f"{name}.npy", _with_gaps(labels, kept).reshape(shape))
        return f"{name}.npy"

    return InputPoints(path.stem, points, columns, _describe(path, points), notes, write)


def _read_photograph(path: Path) -> InputPoints:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
            notes = []
            if getattr(opened, "is_animated", False):
                notes.append("Only its first frame is used.")
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # Pillow would clip, not scale, to 8 bits
                image = _scaled_to_8_bits(image)
                notes.append("Its range of greys is scaled to 8 bits.")
            pixels = np.asarray(image.convert("RGBA"))
    except UnidentifiedImageError:
        raise DemoError(f"it is not an image that Pillow can open. {FORMATS}") from None
    except Image.DecompressionBombError:
        raise DemoError("the image has too many pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DemoError(f"the image is damaged or cut short ({error}). Save it again.") from None
    visible = pixels[..., 3] > 0
    if not visible.any():
        raise DemoError("the image is wholly transparent.")

    def write(name: str, centres: np.ndarray, labels: np.ndarray) -> str:
        result = pixels.copy()
        result[visible, :3] = centres.round().astype(np.uint8)[labels]
        opaque = (pixels[..., 3] == 255).all()
        Image.fromarray(result[..., :3] if opaque else result).save(f"{name}.png")
        return f"{name}.png"

    height, width = visible.shape
    what = f"the colours of {path.name}: {width} x {height} pixels"
    return InputPoints(
        path.stem, pixels[visible][:, :3], ("red", "green", "blue"), what, notes, write
    )


def _scaled_to_8_bits(image: Image.Image) -> Image.Image:
    grey = np.asarray(image, dtype=np.float64)
    darkest = np.min(grey, initial=np.inf, where=np.isfinite(grey))
    grey = np.nan_to_num(grey - darkest, posinf=0, neginf=0)
    return Image.fromarray((grey * (255 / (grey.max() or 1))).round().astype(np.uint8))


def _read_csv(path: Path, content: bytes) -> InputPoints:
    stem = path.stem
    for magic, decompress in _COMPRESSED.items():
        if content.startswith(magic):
            try:
                content, stem = decompress(content), Path(stem).stem
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise DemoError(f"it is compressed, and damaged or cut short ({error}).") from None
    table = read_table(content)
    kept = np.isfinite(table.numbers).all(axis=1)
    if not kept.all():
        lines = [str(line) for line, keep in zip(table.lines, kept, strict=True) if not keep]
        table.notes.append(
            f"Left out for a missing value, as cluster -1: {counted(len(lines), 'row')} "
            f"(line {abridged(lines)})."
        )

    def write(name: str, centres: np.ndarray, labels: np.ndarray) -> str:
        with open(f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=table.delimiter)
            writer.writerow([*table.header, "cluster"])
            every = _with_gaps(labels, kept).tolist()
            writer.writerows([*row, label] for row, label in zip(table.rows, every, strict=True))
        return f"{name}.csv"

    points = table.numbers[kept]
    names = f" ({abridged(table.columns)})"
    return InputPoints(
        stem, points, table.columns, _describe(path, points) + names, table.notes, write
    )


def _describe(path: Path, points: np.ndarray) -> str:
    rows, columns = points.shape
    return f"{path.name}: {counted(rows, 'point')} with {counted(columns, 'coordinate')}"


def _with_gaps(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A label for every row, with -1 for those that were left out."""
    every = np.full(len(kept), -1, np.int32)
    every[kept] = labels
    return every
