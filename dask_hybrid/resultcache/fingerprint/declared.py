"""Steps and hybrid functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dask_hybrid.devices.current import current_worker, worker_device
from dask_hybrid.resultcache.fingerprint import distributions, modules
from dask_hybrid.resultcache.fingerprint.loaders import SetupUse
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable
from dask_hybrid.resultcache.fingerprint.walker import Walker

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
        _add_named_body(walker, hybrid, gpu)
    elif isinstance(gpu, bytes):
        _add_pickled_body(walker, hybrid)
    else:
        walker.add(gpu)
    if load is not None:
        digest, mentions = walker.add_apart(load)
        walker.mentions.setups.append(SetupUse(hybrid.__name__, hybrid.setup, digest, mentions))


def _add_pickled_body(walker: Walker, hybrid: Any) -> None:
    """As it reaches a worker. The pickle may hold no more than the body's name."""
    try:
        body = hybrid.gpu_body
    except Exception:  # importing can raise anything
        if hybrid.pool == "gpu":
            raise
        _leave_out_gpu_body(walker, hybrid)
    else:
        walker.add(body)


def _add_named_body(walker: Walker, hybrid: Any, name: str) -> None:
    """Never imported, since it is named precisely so that the client need not."""
    module = name.partition(":")[0] if ":" in name else name.rpartition(".")[0]
    top = module.partition(".")[0]
    if top in _GPU_ONLY or distributions.version(top) or modules.find(top):
        walker.tag(name)
        modules.add_source(walker, module)
    elif current_worker() and hybrid.pool != "gpu":
        _leave_out_gpu_body(walker, hybrid)
    else:
        raise Unfingerprintable(
            f"the GPU body {name!r} is not on the client, so an edit to it would go unnoticed; put"
            " its source on the client's path (it is read, not imported)"
        )


def _leave_out_gpu_body(walker: Walker, hybrid: Any) -> None:
    """A CPU worker may lack the GPU packages. Its results come from the CPU body alone."""
    walker.tag("no GPU body here")
    walker.mentions.guards.append(_RunsOnCPU(hybrid.__name__, hybrid.arrays))


@dataclass(frozen=True)
class _RunsOnCPU:
    """A guard over a digest that leaves out a GPU body."""

    name: str
    arrays: str | None

    def change(self) -> str | None:
        if self.arrays in worker_device(current_worker()).libraries:
            return f"the GPU body of {self.name} could not be loaded for its fingerprint"
        return None
