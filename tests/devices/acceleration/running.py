"""Computing a collection both ways, and seeing what the GPU worker did."""

from collections import Counter
from typing import NamedTuple

import dask
import numpy as np

import dask_hybrid as dh


class Run(NamedTuple):
    result: object
    uploaded: int
    on_device: int  # calls
    on_host: dict  # the reason for each operation


def _totals(client):
    status = dh.status(client).to_dict()
    calls = sum(row["counts"].get("accelerated_calls", 0) for row in status["prefixes"])
    rows = status["acceleration"]["on_host"]
    on_host = Counter({(row["operation"], row["reason"]): row["seconds"] for row in rows})
    return status["moved"]["upload"]["bytes"], calls, on_host


def run(client, collection):
    """Compute it on a plugin that has seen nothing yet."""
    plugin = client.cluster.scheduler.plugins["hybrid"]
    client.unregister_scheduler_plugin("hybrid")
    client.register_plugin(dh.HybridScheduler(accelerate=True, plain=plugin.plain))
    uploaded = _totals(client)[0]
    (result,) = dask.compute(collection, scheduler=client)
    total, calls, on_host = _totals(client)
    client.cluster.scheduler.plugins["hybrid"].validate()
    return Run(result, total - uploaded, calls, dict(on_host.keys()))


def assert_same(result, expected):
    """Equal in type, dtype and shape, and in value up to rounding."""
    assert type(result) is type(expected)
    if isinstance(result, tuple | list):
        for ours, theirs in zip(result, expected, strict=True):
            assert_same(ours, theirs)
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(result, expected)
        return
    tolerance = np.finfo(expected.dtype).eps ** 0.6
    values = np.abs(np.ma.filled(np.asanyarray(expected), 0))
    scale = max(np.max(values, where=np.isfinite(values), initial=0), 1)
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance * scale)


def checked(client, collection):
    """`run`, once its result is known to be plain Dask's."""
    done = run(client, collection)
    assert_same(done.result, dask.compute(collection, scheduler="sync")[0])
    return done
