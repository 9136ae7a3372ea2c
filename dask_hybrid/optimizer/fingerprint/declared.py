"""Steps and hybrid functions."""

from __future__ import annotations

from typing import Any

from dask_hybrid.optimizer.fingerprint import distributions, modules
from dask_hybrid.optimizer.fingerprint.loaders import SetupUse
from dask_hybrid.optimizer.fingerprint.refusal import Unfingerprintable
from dask_hybrid.optimizer.fingerprint.walker import Walker

# Libraries that only GPU nodes tend to have. Each worker adds its own version to the digest.
_GPU_ONLY = {"cupy", "cupyx", "cudf", "cuml", "cucim", "numba", "torch", "torchvision", "triton"}


def add_step(walker: Walker, step: Any) -> None:
    # Where a step may move, and whether it is cached, does not change what it returns.
    walker.add(step.__wrapped__)


def add_hybrid(walker: Walker, hybrid: Any) -> None:
    cpu, gpu, *settings, load = hybrid.parts()
    walker.tag("hybrid")
    walker.add(cpu)
    walker.add_quietly(settings)
    if isinstance(gpu, str):
        _add_named_body(walker, gpu)
    elif isinstance(gpu, bytes):
        # As it reaches a worker. The pickle may hold no more than the body's name.
        walker.add(hybrid.gpu_body)
    else:
        walker.add(gpu)
    if load is not None:
        digest, mentions = walker.add_apart(load)
        walker.mentions.setups.append(SetupUse(hybrid.__name__, hybrid.setup, digest, mentions))


def _add_named_body(walker: Walker, name: str) -> None:
    """Never imported, since it is named precisely so that the client need not."""
    walker.tag(name)
    module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
    top = module.partition(".")[0]
    if top not in _GPU_ONLY and not distributions.version(top) and not modules.find(top):
        raise Unfingerprintable(
            f"the GPU body {name!r} is not on the client, so an edit to it would go unnoticed; put"
            " its source on the client's path (it is read, not imported)"
        )
    modules.add_source(walker, module)
