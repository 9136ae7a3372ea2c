"""The reorder and cache passes on real image computation. Profiling and planning are timed."""

import tempfile
import time
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path

import dask
import dask.bag as db
import numpy as np
from PIL import Image, ImageFilter

import dask_hybrid as dh

from .figures import in_new_process, main, tracked
from .scale import QUICK

IMAGES, SIDE = (8, 256) if QUICK else (64, 640)


@dh.step
def decode(path):
    with Image.open(path) as image:
        return image.convert("RGB")


@dh.step(movable=True)
def blur(image):
    return image.filter(ImageFilter.GaussianBlur(4))


@dh.step(movable=True)
def grayscale(image):
    return image.convert("L")


@dh.step(movable=True)
def centre(image):
    margin = (image.width - 224) // 2
    return image.crop((margin, margin, margin + 224, margin + 224))


@dh.step
def denoise(image):
    return image.convert("L").filter(ImageFilter.MedianFilter(5)).reduce(4)


def brightness(image, gain=1):
    return float(np.mean(image)) * gain


def pipeline(paths, *steps):
    return reduce(db.Bag.map, steps, db.from_sequence(paths, npartitions=8))


def write_images(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGES, SIDE // 2, SIDE // 2, 3), np.uint8)
    paths = [str(Path(folder, f"{i}.jpg")) for i in range(IMAGES)]
    for path, each in zip(paths, pixels, strict=True):
        Image.fromarray(each).resize((SIDE, SIDE)).save(path)
    return paths


def timed(bag, **switches):
    start = time.perf_counter()
    (bag,) = dh.optimize(bag, **switches) if switches else (bag,)
    result = bag.compute(scheduler="threads")
    return time.perf_counter() - start, result


@contextmanager
def nothing_kept():
    """No profiles, and an empty cache."""
    with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
        yield


def with_images(measure):
    with tempfile.TemporaryDirectory() as folder:
        return in_new_process(measure, write_images(folder))


def speedups_of_reordering(paths):
    bag = pipeline(paths, decode, blur, grayscale, centre, brightness)
    timed(pipeline(paths[:1], decode))  # Dask's and Pillow's own imports are not timed.
    (stock, expected), speedups = timed(bag), []
    for _ in range(2):
        with nothing_kept():
            moved, result = timed(bag, cache=False, fuse=False)
        np.testing.assert_allclose(result, expected, rtol=0.01)
        speedups.append(stock / moved)
    return speedups


def ratios_of_caching(paths):
    """The second run has another last step."""
    timed(pipeline(paths[:1], decode))
    stock, expected = timed(pipeline(paths, decode, denoise, brightness))
    edited, ratios = dh.step(partial(brightness, gain=2)), []
    for _ in range(2):
        with nothing_kept():
            first, _ = timed(pipeline(paths, decode, denoise, dh.step(brightness)), cache="auto")
            second, result = timed(pipeline(paths, decode, denoise, edited), cache="auto")
        assert result == [2 * each for each in expected]
        ratios.append(first / stock)
    return [*ratios, stock / second]


REORDERING = ["first call", "later call"]
CACHING = ["filling, first call: time over stock", "filling, later call", "second run: speedup"]


def reordering():
    return dict(zip(REORDERING, with_images(speedups_of_reordering), strict=True))


def caching():
    """Target: a second run is at least 10 times as fast as stock Dask."""
    return dict(zip(CACHING, with_images(ratios_of_caching), strict=True))


Reordering = tracked(reordering, REORDERING, "times stock Dask")
Caching = tracked(caching, CACHING)

if __name__ == "__main__":
    main(Reordering, Caching)
