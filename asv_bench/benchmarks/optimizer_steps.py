"""The reorder and cache passes on real image computation. Profiling and planning are timed."""

import statistics
import tempfile
import time
from functools import partial, reduce
from pathlib import Path

import dask
import dask.bag as db
import numpy as np
from PIL import Image, ImageFilter

import dask_hybrid as dh

from .scale import QUICK

REPEATS = 1 if QUICK else 3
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


def fresh(measure):
    """The medians of `measure`'s ratios, each round with no profiles and an empty cache."""
    rounds = []
    with tempfile.TemporaryDirectory() as images:
        paths = write_images(images)
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
                rounds.append(measure(paths))
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def reordering(paths):
    bag = pipeline(paths, decode, blur, grayscale, centre, brightness)
    stock, expected = timed(bag)
    moved, result = timed(bag, cache=False, fuse=False)
    np.testing.assert_allclose(result, expected, rtol=0.01)
    return {"speedup": stock / moved}


def caching(paths, **switches):
    """The second run has another last step."""
    stock, expected = timed(pipeline(paths, decode, denoise, brightness))
    first, _ = timed(pipeline(paths, decode, denoise, dh.step(brightness)), **switches)
    edited = dh.step(partial(brightness, gain=2))
    second, result = timed(pipeline(paths, decode, denoise, edited), **switches)
    assert result == [2 * each for each in expected]
    return {"speedup": first / second, "first": first / stock}


def figures():
    return {
        "reorder": fresh(reordering),
        "all": fresh(partial(caching, cache=True)),
        "alone": fresh(partial(caching, reorder=False, fuse=False)),
    }


class Steps:
    """Target: a second run is at least 10 times as fast as the first."""

    unit, timeout = "ratio", 300

    def setup_cache(self):
        return figures()

    def track_reorder_alone_speedup(self, found):
        return found["reorder"]["speedup"]

    def track_second_run_speedup(self, found):
        return found["all"]["speedup"]

    def track_second_run_speedup_cache_alone(self, found):
        return found["alone"]["speedup"]

    def track_first_run_time_over_stock(self, found):
        return found["all"]["first"]


if __name__ == "__main__":
    found = figures()
    print(f"reorder alone: {found['reorder']['speedup']:.1f}x stock Dask")
    print(f"second run: {found['all']['speedup']:.0f}x the first; ", end="")
    print(f"cache alone {found['alone']['speedup']:.0f}x")
    print(f"first run: {found['all']['first']:.2f}x stock Dask's time")
