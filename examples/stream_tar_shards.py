"""Pictures from tar shards in WebDataset's layout, which are sorted by class and yet mix well.

python stream_tar_shards.py [number of shards]
"""

import io
import sys
import tarfile
import tempfile
from itertools import groupby
from pathlib import Path

import dask.bag as db
import fsspec
import numpy as np
from PIL import Image

import dask_hybrid as dh

PER_SHARD, SIDE = 64, 48


@dh.step(cache=False)
def read_shard(url):
    """Consecutive files of one name, such as 17.jpg and 17.cls, make a sample."""
    with fsspec.open(url) as file, tarfile.open(fileobj=file, mode="r|*") as tar:
        files = (member for member in tar if member.isfile())
        return [
            {Path(member.name).suffix: tar.extractfile(member).read() for member in members}
            for _, members in groupby(files, lambda member: Path(member.name).with_suffix(""))
        ]


@dh.step
def decode(files):
    return np.asarray(Image.open(io.BytesIO(files[".jpg"])).convert("RGB")), int(files[".cls"])


@dh.step(random=True)
def crop(sample):
    image, label = sample
    top, left = (dh.rng().integers(side - SIDE + 1) for side in image.shape[:2])
    return image[top : top + SIDE, left : left + SIDE], label


def write_shards(folder, count):
    """Each shard has one class, as when a folder tree is packed in order."""
    chance = np.random.default_rng(0)
    for label in range(count):
        with tarfile.open(Path(folder, f"shard-{label:04}.tar"), "w") as tar:
            for number in range(label * PER_SHARD, (label + 1) * PER_SHARD):
                picture = Image.fromarray(chance.integers(256, size=(64, 64, 3), dtype=np.uint8))
                picture.save(jpeg := io.BytesIO(), "JPEG")
                for suffix, data in (("jpg", jpeg.getvalue()), ("cls", str(label).encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return sorted(map(str, Path(folder).glob("*.tar")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # For a remote store, write its URLs as "ssdcache::s3://...", and they are copied ahead.
        urls = write_shards(folder, int(sys.argv[1]) if sys.argv[1:] else 20)
        shards = db.from_sequence(urls, partition_size=1)  # so that each shard is a piece
        samples = shards.map(read_shard).flatten().map(decode).map(crop)
        with dh.stream(samples, batch_size=32, shuffle=True) as loader:
            labels = [labels for _, labels in loader]
        classes = np.mean([len(set(batch)) for batch in labels])
        print(f"{len(labels)} batches, with {classes:.1f} of {len(urls)} classes in each")
