"""Checks the demo's K-means against plain NumPy, one iteration at a time.

Comparing final centres would refuse correct results. Data with few decimals has points that are
equally far from two centres, and the order of additions decides which one looks nearer. CuPy adds
in another order than NumPy does, and one point that goes the other way changes all later
iterations. So each iteration is checked from its own start, and a tied point may go to either
centre.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dask_hybrid.cli.demo.kmeans import Iteration, blocks

SUM_TOLERANCE = 1e-9  # of a column's largest value, in a mean


def first_wrong_iteration(
    points: np.ndarray, first_centres: np.ndarray, iterations: Sequence[Iteration]
) -> int | None:
    """The number, from 1, of the first that does not follow from the one before. None if all do."""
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
