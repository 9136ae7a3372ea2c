"""K-means for the demo: the hybrid function that it schedules, and the NumPy around that."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_hybrid.devices.current import current_worker, worker_device
from dask_hybrid.devices.gpu import gpu_of
from dask_hybrid.devices.libraries import LIBRARIES, Library
from dask_hybrid.functions.hybrid import hybrid

# Shirahata et al. (SWoPP 2010) timed a K-means map at 65 s on a core and 12 to 17 s on a GPU.
EMULATED_SECONDS = {"cpu": 65 / 200, "gpu": 14 / 200}
# About 30 ms for a chunk of the default data: half of its kernel, as PCIe often costs.
EMULATED_BANDWIDTH = "8 MB/s"
BLOCK_SIZE = 200_000  # intermediate values that plain NumPy holds at once


class ChunkResult(NamedTuple):
    """What one task found, and where and when."""

    sums: np.ndarray
    counts: np.ndarray
    pool: str
    ended: float
    overran: bool  # whether the real work took longer than the emulated device would


class Iteration(NamedTuple):
    """The centres after one iteration, and the number of points that each is the mean of."""

    centres: np.ndarray
    counts: np.ndarray


def load(path: str, rows: slice) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[rows])


def nearest_sums(points: Any, centres: Any) -> ChunkResult:
    """The sum and the number of the points nearest to each centre, in NumPy or in CuPy.

    On an emulated device, it is drawn out to that device's duration.
    """
    here, started = worker_device(current_worker()), time.monotonic()
    closest = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
    members = (closest[:, None] == np.arange(len(centres), like=points)).astype(points.dtype)
    sums, counts = members.T @ points, members.sum(axis=0)
    emulated, took = EMULATED_SECONDS[here.pool] * here.emulated, time.monotonic() - started
    time.sleep(max(0.0, emulated - took))
    return ChunkResult(sums, counts, here.pool, time.time(), 0 < 1.25 * emulated < took)


assign = hybrid(nearest_sums)


def load_on_gpu(path: str, rows: slice) -> Any:
    """With `assign_on_gpu`, K-means as it is written by hand for GPUs alone."""
    return _gpu_library().to_device(load(path, rows))


def assign_on_gpu(points: Any, centres: np.ndarray) -> ChunkResult:
    library = _gpu_library()
    found = nearest_sums(points, library.to_device(centres))
    return found._replace(sums=library.to_host(found.sums), counts=library.to_host(found.counts))


def _gpu_library() -> Library:
    """CuPy, or on an emulated GPU the library that charges for copies in its place."""
    return gpu_of(current_worker()).storage_for(LIBRARIES["cupy"])


def combine(centres: np.ndarray, chunks: Sequence[ChunkResult]) -> Iteration:
    """The next centres. One that has lost all its points stays where it is."""
    sums = np.sum([chunk.sums for chunk in chunks], axis=0)
    counts = np.sum([chunk.counts for chunk in chunks], axis=0)
    means = sums / np.maximum(counts, 1)[:, None]
    return Iteration(np.where(counts[:, None] > 0, means, centres), counts)


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The index of each point's nearest centre, by a matrix product, as a file may be large."""
    origin = centres.mean(axis=0)  # far from it, the product would lose the differences
    shifted = centres - origin
    halves = (shifted**2).sum(axis=1) / 2
    labels = [
        (halves - (block - origin) @ shifted.T).argmin(axis=1)
        for block in blocks(points, max(centres.shape))
    ]
    return np.concatenate(labels)


def plain_kmeans(points: np.ndarray, centres: np.ndarray, iterations: int) -> np.ndarray:
    """Lloyd's algorithm, without Dask or hybrid functions."""
    centres = centres.copy()
    for _ in range(iterations):
        labels = nearest(points, centres)
        for cluster in np.unique(labels):
            centres[cluster] = points[labels == cluster].mean(axis=0)
    return centres


def blocks(points: np.ndarray, values_each: int) -> Iterator[np.ndarray]:
    """The points in slices, for a computation that needs `values_each` for each point."""
    step = max(1, BLOCK_SIZE // values_each)
    return (points[start : start + step] for start in range(0, len(points), step))


def first_centres(points: np.ndarray, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++. It gives fewer centres if there are fewer distinct points."""
    centres = [points[rng.integers(len(points))]]
    distances = ((points - centres[0]) ** 2).sum(axis=1)
    while len(centres) < clusters and (total := distances.sum()) > 0:
        candidates = points[rng.choice(len(points), 4, p=distances / total)]
        options = [np.minimum(distances, ((points - c) ** 2).sum(axis=1)) for c in candidates]
        best = int(np.argmin([option.sum() for option in options]))
        centres.append(candidates[best])
        distances = options[best]
    return np.array(centres)


def blobs(rows: int, columns: int, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Points scattered around random centres."""
    centres = rng.uniform(-10, 10, (clusters, columns))
    return centres[rng.integers(clusters, size=rows)] + rng.normal(size=(rows, columns))
