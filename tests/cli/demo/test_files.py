import bz2
import gzip
import io
import lzma
from functools import partial

import numpy as np
import pytest
from PIL import Image

from dask_hybrid.cli.demo import DemoError, kmeans
from dask_hybrid.cli.demo.files import read_points

GRID = np.arange(12).reshape(6, 2)
NOISE = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)


def saved(array, save=np.save):
    save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def encoded(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content)
        return read_points(tmp_path / name)

    return load


def clustered(data, centres, folder):
    centres = np.array(centres, float)
    return data.write(folder, centres, kmeans.nearest(data.points, centres))


@pytest.mark.parametrize(
    "array",
    [
        GRID.astype("u1"),
        GRID.astype(">f2"),
        GRID.astype(np.longdouble),
        np.asfortranarray(GRID),
        GRID.reshape(2, 3, 2),
        np.array([(a, "text", b) for a, b in GRID], [("a", "i4"), ("s", "U4"), ("b", "f8")]),
    ],
)
def test_any_array_of_real_numbers_gives_its_rows(array, load):
    assert load("named wrongly.csv", saved(array)).points.tolist() == GRID.tolist()


def test_labels_keep_the_arrays_shape_and_mark_the_rows_left_out(load, tmp_path):
    data = load("a.b.npy", saved([[[0.0], [np.nan]], [[9.0], [1.0]]]))
    centres, labels = clustered(data, [[0.5], [9]], tmp_path)
    assert np.load(labels).tolist() == [[0, -1], [1, 0]] and labels.name == "a.b-clustered.npy"
    assert centres.read_text().split() == ["cluster,points,x0", "0,2,0.5", "1,1,9.0"]
    assert "1 row" in data.notes[-1]
    assert load("line.npy", saved([True, False])).points.tolist() == [[1], [0]]


def test_a_table_is_written_back_whole_with_a_cluster_column(load, tmp_path):
    data = load("t.csv.gz", gzip.compress(b"name;x\nann;0,5\nbob;\ncy;9\n"))
    _, table = clustered(data, [[0], [10]], tmp_path)
    assert table.read_text().split() == ["name;x;cluster", "ann;0,5;0", "bob;;-1", "cy;9;1"]
    assert "line 3" in data.notes[-1]
    assert load("like a bitmap.txt", b"BMI,age\n21,30\n").points.tolist() == [[21, 30]]


@pytest.mark.parametrize("compress", [partial(bz2.compress, compresslevel=1), lzma.compress])
def test_a_table_may_be_compressed(compress, load):
    assert load("t.csv.z", compress(b"1,2\n3,4\n")).points.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("1", "BMP"), ("LA", "PNG"), ("RGB", "WEBP")],
)
def test_a_photograph_in_any_mode_gives_its_colours(mode, format, load):
    image = Image.new("RGB", (8, 6), "white").convert(mode)
    points = load("photo", encoded(image, format)).points
    assert points.shape == (48, 3) and points.min() >= 250


def test_deep_greys_are_scaled_rather_than_clipped(load):
    image = Image.fromarray(np.array([[1000, 2000, 6000]], np.uint16))
    assert load("deep.png", encoded(image, "PNG")).points[:, 0].tolist() == [0, 51, 255]


def test_a_photograph_stays_upright_and_transparent(load, tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned
    pixels = np.array([[[250, 0, 0, 255], [0, 0, 240, 128], [0, 99, 0, 0]]], np.uint8)
    data = load("p.png", encoded(Image.fromarray(pixels), "PNG", exif=exif))
    assert len(data.points) == 2
    _, picture = clustered(data, [[255, 0, 0], [0, 0, 255]], tmp_path)
    with Image.open(picture) as image:
        result = np.asarray(image).tolist()
    assert result == [[[255, 0, 0, 255]], [[0, 0, 255, 128]], [[0, 99, 0, 0]]]


BAD = {
    "empty.csv": (b"", "it is empty"),
    "cut.npy": (saved(GRID)[:-8], "cut short"),
    "header.npy": (saved(GRID)[:20], "cut short"),
    "text.npy": (b"1,2\n", "not a .npy file"),
    "objects.npy": (saved(np.array([{}, 1])), "Python objects"),
    "complex.npy": (saved(GRID * 1j), "complex128, not real numbers"),
    "words.npy": (saved(["a"]), "not real numbers"),
    "none.npy": (saved(np.zeros((0, 3))), "no points"),
    "scalar.npy": (saved(1.0), "no points"),
    "nan.npy": (saved([np.nan]), "no complete row"),
    "huge.npy": (saved([1e200]), "overflow"),
    "many.npz": (saved(GRID, np.savez), "zip archive"),
    "cut.jpg": (encoded(Image.fromarray(NOISE), "JPEG")[:900], "cut short"),
    "cut.png": (encoded(Image.fromarray(NOISE), "PNG")[:900], "cut short"),
    "page.jpg": (b"<html>404</html>", "not an image"),
    "phone.heic": (b"\0\0\0\x18ftypheic", "HEIC"),
    "clear.png": (encoded(Image.new("RGBA", (2, 2)), "PNG"), "wholly transparent"),
    "cut.csv.gz": (gzip.compress(b"1,2\n")[:-9], "cut short"),
}


@pytest.mark.parametrize("name", BAD)
def test_an_unreadable_file_is_refused_with_its_cause(name, load):
    content, cause = BAD[name]
    with pytest.raises(DemoError, match=f"Cannot read .*{name}: .*{cause}"):
        load(name, content)
