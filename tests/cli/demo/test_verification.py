"""The demo's check lets ties go either way, and nothing else."""

import numpy as np
import pytest

from dask_hybrid.cli.demo import kmeans
from dask_hybrid.cli.demo.kmeans import Iteration, first_wrong_iteration


def one_decimal_data(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(0.5, 0.3, size=(600, 4)).round(1)
    return points, kmeans.first_centres(points, 8, rng)


def in_order(squares):
    return squares[..., 0] + squares[..., 1] + squares[..., 2] + squares[..., 3]


def as_a_tree(squares):
    """As CuPy's reductions add."""
    return (squares[..., 0] + squares[..., 2]) + (squares[..., 1] + squares[..., 3])


def run(points, centres, add, spoil=None):
    """Five iterations. `spoil` changes the labels of the third."""
    iterations = []
    for number in range(1, 6):
        labels = add((points[:, None] - centres) ** 2).argmin(axis=1)
        members = labels[:, None] == np.arange(len(centres))
        if spoil and number == 3:
            spoil(members)
        counts = members.sum(axis=0)
        centres = members.T @ points / counts[:, None]
        iterations.append(Iteration(centres, counts))
    return iterations


def test_honest_results_pass_although_their_ties_broke_differently():
    diverged = 0
    for seed in range(12):
        points, first = one_decimal_data(seed)
        cpu, gpu = run(points, first, in_order), run(points, first, as_a_tree)
        diverged += not np.allclose(cpu[-1].centres, gpu[-1].centres, rtol=1e-6)
        assert first_wrong_iteration(points, first, cpu) is None
        assert first_wrong_iteration(points, first, gpu) is None
    assert diverged >= 3


def mislabel_a_point(members):
    members[0] = np.roll(members[0], 1)


def swap_two_points(members):
    other = np.flatnonzero((members != members[0]).any(axis=1))[0]
    members[[0, other]] = members[[other, 0]]


def lose_a_point(members):
    members[0] = False


@pytest.mark.parametrize("spoil", [mislabel_a_point, swap_two_points, lose_a_point])
@pytest.mark.parametrize("seed", range(3))
def test_one_wrong_point_among_600_is_caught(spoil, seed):
    points, first = one_decimal_data(seed)
    assert first_wrong_iteration(points, first, run(points, first, as_a_tree, spoil)) == 3


@pytest.mark.parametrize(("error", "wrong"), [(1e-10, None), (1e-5, 1), (np.nan, 1)])
@pytest.mark.parametrize("cluster", range(8))
def test_a_centre_that_is_off_is_caught_even_beside_ties(error, wrong, cluster):
    points, first = one_decimal_data(0)
    iteration = run(points, first, as_a_tree)[0]
    iteration.centres[cluster, 1] += error
    assert first_wrong_iteration(points, first, [iteration]) == wrong


def test_a_centre_without_points_must_stay():
    points, first, counts = np.array([[0.0], [2]]), np.array([[0.0], [9]]), np.array([2, 0])
    assert first_wrong_iteration(points, first, [Iteration(np.array([[1], [9]]), counts)]) is None
    assert first_wrong_iteration(points, first, [Iteration(np.array([[1], [0]]), counts)]) == 1
