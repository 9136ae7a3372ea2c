"""An image pipeline, written in its natural order and left to dh.stream to speed up.

python stream_images.py [number of pictures]
"""

import sys
import tempfile
from pathlib import Path

import dask.bag as db
import numpy as np
from PIL import Image, ImageFilter

import dask_hybrid as dh

SIDE = 128


@dh.step
def decode(path):
    return {"image": np.asarray(Image.open(path).convert("RGB")), "label": int(path.parent.name)}


@dh.step(movable=True)
def sharpen(sample):
    picture = Image.fromarray(sample["image"]).filter(ImageFilter.UnsharpMask(3))
    return {**sample, "image": np.asarray(picture)}


@dh.step(movable=True, random=True)
def crop(sample):
    top, left = (dh.rng().integers(side - SIDE + 1) for side in sample["image"].shape[:2])
    return {**sample, "image": sample["image"][top : top + SIDE, left : left + SIDE].copy()}


@dh.step(movable=True, random=True, after=crop)
def flip(sample):
    return {**sample, "image": sample["image"][:, :: dh.rng().choice([1, -1])]}


@dh.step
def normalize(sample):
    return {**sample, "image": sample["image"].astype(np.float32) / 127.5 - 1}


def paint(folder, count):
    """Stand-ins for photographs, in one folder for each class."""
    for number in range(count):
        path = Path(folder, str(number % 4), f"{number}.jpg")
        path.parent.mkdir(exist_ok=True)
        coarse = np.random.default_rng(number).integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((480, 360), Image.Resampling.BICUBIC).save(path)
    return sorted(Path(folder).glob("*/*.jpg"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = db.from_sequence(paint(folder, int(sys.argv[1]) if sys.argv[1:] else 512), 32)
        samples = paths.map(decode).map(sharpen).map(crop).map(flip).map(normalize)
        with dh.stream(samples, batch_size=32, shuffle=True, cache="auto") as loader:
            for epoch in range(3):
                batches = [(batch["image"].std(), batch["label"]) for batch in loader]
                print(f"epoch {epoch}: {len(batches)} batches, spread {batches[0][0]:.4f}")
            for name, step in loader.stats()["steps"].items():
                print(f"{name:12} {step['seconds']:6.2f} s on the {step['place']}")
