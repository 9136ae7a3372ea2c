"""Making the nanny of one worker process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import dask.config
from distributed import Nanny

from dask_hybrid.deploy.node import allocator
from dask_hybrid.deploy.node.machine import VISIBLE
from dask_hybrid.deploy.options import CUDA_OPTIONS


def cpu_nanny(scheduler: str | None, **options: Any) -> Nanny:
    """A worker that sees no GPU, so that no library takes memory on one."""
    return _finish(Nanny(scheduler, **options), "")


def gpu_nanny(
    scheduler: str | None, *, devices: tuple[str, ...], emulated: bool, **options: Any
) -> Nanny:
    """A worker for the first of `devices`: dask-cuda's, if that is installed."""
    resources = {"GPU": 1, **options.pop("resources", {})}
    if emulated or not find_spec("dask_cuda"):
        plain = {name: value for name, value in options.items() if name not in CUDA_OPTIONS}
        nanny, visible = Nanny(scheduler, **plain), devices[0]
    else:
        # As in dask-cuda's own clusters, the other GPUs stay visible for transfers over NVLink.
        nanny, visible = _cuda_nanny(scheduler, devices[0], options), ",".join(devices)
    nanny.resources = resources
    return _finish(nanny, visible)


def _cuda_nanny(scheduler: str | None, device: str, options: dict[str, Any]) -> Nanny:
    try:
        from dask_cuda import CUDAWorker
    except ImportError as error:
        raise ImportError(
            f"dask-cuda is installed but cannot be imported ({error}). Repair it, or uninstall "
            "it to get plain GPU workers."
        ) from error

    # CUDAWorker gives the nanny its own values for these, and would refuse a second.
    env, plugins, config = (options.pop(name, None) for name in ("env", "plugins", "config"))
    preload = options.pop("preload", dask.config.get("distributed.worker.preload"))
    # It makes one nanny for each visible GPU, and numbers their names if there are several.
    with _visible(device):
        (nanny,) = CUDAWorker(
            scheduler, **{"dashboard": False, "preload": _listed(preload), **options}
        ).nannies
    nanny.env.update({name: str(value) for name, value in (env or {}).items()})
    nanny.config.update(config or {})
    nanny.worker_kwargs["plugins"] = (*nanny.worker_kwargs["plugins"], *(plugins or ()))
    return nanny


@contextmanager
def _visible(device: str) -> Iterator[None]:
    before = os.environ.get(VISIBLE)
    os.environ[VISIBLE] = device
    try:
        yield
    finally:
        if before is None:
            del os.environ[VISIBLE]
        else:
            os.environ[VISIBLE] = before


def _finish(nanny: Nanny, visible: str) -> Nanny:
    nanny.env[VISIBLE] = visible
    nanny.preload = [*_listed(nanny.preload), allocator.__name__]
    if nanny.preload_argv and not isinstance(nanny.preload_argv[0], str):
        nanny.preload_argv = [*nanny.preload_argv, []]  # a list for each preload
    return nanny


def _listed(preload: Any) -> list[str]:
    return [os.fspath(preload)] if isinstance(preload, str | os.PathLike) else list(preload)
