"""K-means for the demo: the hybrid function that it schedules, and the NumPy that checks it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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

SUM_TOLERANCE = 1e-9  # of a column's largest value, in a mean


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


def first_wrong_iteration(
    points: np.ndarray, first_centres: np.ndarray, iterations: Sequence[Iteration]
) -> int | None:
    """The number, from 1, of the first that does not follow from the one before. None if all do.

    Comparing final centres would refuse correct results. Data with few decimals has points that are
    equally far from two centres, and the order of additions decides which one looks nearer. CuPy
    adds in another order than NumPy does, and one point that goes the other way changes all later
    iterations. So each iteration is checked from its own start, and a tied point may go either way.
    """
    starts = [first_centres, *(iteration.centres for iteration in iterations)]
    with ThreadPoolExecutor() as threads:
        verdicts = threads.map(lambda *step: _is_correct(points, *step), starts, iterations)
        return next((number for number, good in enumerate(verdicts, 1) if not good), None)


def _is_correct(points: np.ndarray, start: np.ndarray, result: Iteration) -> bool:
    if result.counts.sum() != len(points):
        return False
    candidates = _nearest_centres(points, start)
    is_tied = candidates.sum(axis=1) > 1
    slack = SUM_TOLERANCE * np.abs(points).max(axis=0)
    for cluster, (centre, count) in enumerate(zip(result.centres, result.counts, strict=True)):
        certain = points[candidates[:, cluster] & ~is_tied]
        tied = np.sort(points[candidates[:, cluster] & is_tied], axis=0)
        taken = int(count) - len(certain)  # how many of the tied points it must have
        if not 0 <= taken <= len(tied):
            return False
        lowest = highest = start[cluster]  # a centre without points stays where it is
        if count:
            lowest = (certain.sum(axis=0) + tied[:taken].sum(axis=0)) / count
            highest = (certain.sum(axis=0) + tied[::-1][:taken].sum(axis=0)) / count
        if not ((lowest - slack <= centre) & (centre <= highest + slack)).all():
            return False
    # Whichever way the ties went, every point counts once.
    mean = result.counts @ result.centres / len(points)
    return bool((np.abs(mean - points.mean(axis=0)) <= slack).all())


def _nearest_centres(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """For each point and centre, whether some order of additions would find it the nearest."""
    # Each difference, square and addition rounds once, in both distances and on both devices.
    rounding = 4 * (points.shape[1] + 2) * np.finfo(np.float64).eps
    found = []
    for block in blocks(points, centres.size):
        distances = ((block[:, None] - centres) ** 2).sum(axis=2)
        found.append(distances <= distances.min(axis=1, keepdims=True) * (1 + rounding))
    return np.concatenate(found)
