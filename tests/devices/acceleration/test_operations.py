"""Each listed operation exists on both sides, and gives the host's result on the device."""

from importlib import import_module

import dask.array as da
import numpy as np
import pytest

from dask_hybrid.core import _compat
from dask_hybrid.devices.acceleration.operations import OPERATIONS, operation_of
from dask_hybrid.devices.rearranging import qualified_name
from tests.devices.acceleration.running import assert_same

X = np.random.default_rng(0).uniform(0.1, 0.9, (12, 12))
COUNTS, KERNEL = (X * 9).astype(int) + 1, X[:3, :3].copy()
ARGUMENTS = {
    "arccosh": (X + 1,),
    "bitwise_and bitwise_or bitwise_xor": (COUNTS, COUNTS.T),
    "floor_divide left_shift remainder right_shift": (COUNTS,) * 2,
    "angle": (X + 1j,),
    "invert": (COUNTS,),
    "where": (X > 0.5, X, 0),
    "clip": (X, 0.3, 0.6),
    "dot outer tensordot": (X, X.T),
    "einsum": ("ij,jk", X, X),
    "irfft": (np.fft.rfft(X),),
    "cholesky inv": (X @ X.T + np.eye(12),),
    "solve solve_triangular": (X + 4 * np.eye(12), X),
    "svd": (X, True, False),
    "convolve convolve2d correlate correlate2d fftconvolve oaconvolve": (X, KERNEL),
    "convolve1d correlate1d": (X, KERNEL[0]),
    "gaussian_filter gaussian_filter1d gaussian_gradient_magnitude gaussian_laplace": (X, 1.0),
    "grey_closing grey_dilation grey_erosion grey_opening morphological_gradient maximum_filter "
    "maximum_filter1d median_filter minimum_filter minimum_filter1d uniform_filter1d": (X, 3),
    "percentile_filter rank_filter savgol_filter": (X, 5, 3),
    "resample_poly": (X, 2, 3),
    "binary_closing binary_dilation binary_erosion binary_opening": (X > 0.3,),
    "concatenate hstack stack vstack": ([X, X.T],),
    "expand_dims full_like": (X, 1),
    "take": (X, np.array([1, -2]), 1),
    "broadcast_to": (X, (2, 12, 12)),
    "moveaxis swapaxes": (X, 0, 1),
    "reshape sliding_window_view": (X, (12, 12)),
}
BY_NAME = {name: args for names, args in ARGUMENTS.items() for name in names.split()}


def test_every_operation_gives_the_hosts_result_on_the_device(client):
    graph, expected = {}, {}
    for i, operation in enumerate(OPERATIONS):
        function, name = operation.on_host, operation.name.partition(":")[2]
        assert operation_of(function) is operation
        if name != "empty_like":
            args = BY_NAME.get(name, (X, X.T, X)[: getattr(function, "nin", 1)])
            graph[name, i] = _compat.Task((name, i), function, *args)
            expected[name, i] = function(*args)
    results = client.get(graph, list(graph))
    on_host = client.cluster.scheduler.plugins["hybrid"].manager.accelerator.on_host
    assert not on_host
    for key, result in zip(graph, results, strict=True):
        assert_same(result, expected[key])


@pytest.mark.gpu
def test_cupy_has_every_operation():
    """It needs CuPy, but no GPU."""
    pytest.importorskip("cupy")
    assert [each.name for each in OPERATIONS if not callable(each.on_device)] == []


def test_dask_has_the_functions_that_are_listed_by_name():
    for name in _compat.ARRAY_FUNCTIONS - {"dask.array.linalg._conj_transpose"}:  # not in 2026.3
        module, _, function = name.rpartition(".")
        assert qualified_name(getattr(import_module(module), function)) == name
    assert qualified_name(da.chunk.keepdims_wrapper(np.argmax)) == _compat.KEEPDIMS_WRAPPER
