"""Running both bodies of a hybrid function on one sample, and comparing what they return."""

from __future__ import annotations

import asyncio
import copy
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from html import escape
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
from dask.base import compute, is_dask_collection
from dask.utils import format_time, funcname

from dask_hybrid.core import config
from dask_hybrid.devices.calls import to_host
from dask_hybrid.devices.compare_results import differences
from dask_hybrid.devices.containers import convert
from dask_hybrid.devices.current import Device, local_gpu, worker_device
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.step import wrappers

if TYPE_CHECKING:
    from distributed import Client, Worker

REPEATS, REPEAT_SECONDS = 5, 1.0  # timed calls after the first: this many, or for this long


@dataclass(frozen=True, repr=False)
class Agreement:
    """What `check` found. It is true if the bodies agree, so ``assert dh.check(...)`` works."""

    name: str
    differences: tuple[str, ...]
    cpu_seconds: float | None  # None if the body raised
    gpu_seconds: float | None
    emulated: bool

    @property
    def speedup(self) -> float | None:
        """The CPU body's time over the GPU body's, transfers included."""
        return (
            self.cpu_seconds / self.gpu_seconds if self.cpu_seconds and self.gpu_seconds else None
        )

    def __bool__(self) -> bool:
        return not self.differences

    def __repr__(self) -> str:
        lines = [f"{self.name}: the CPU and GPU bodies {'agree' if self else 'differ'}"]
        lines += [f"  {difference}" for difference in self.differences]
        if self.cpu_seconds and self.gpu_seconds:
            cpu, gpu = format_time(self.cpu_seconds), format_time(self.gpu_seconds)
            lines.append(f"  CPU {cpu}, GPU {gpu}: speedup {self.speedup:.3g}")
        if self.emulated:
            lines.append(
                "  The GPU is emulated: its body ran on the host, so this shows neither the GPU's "
                "rounding nor that its library takes the calls."
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def check(
    function: Callable[..., Any],
    /,
    *sample: Any,
    rtol: float | None = None,
    atol: float | None = None,
    client: Client | None = None,
    **keywords: Any,
) -> Any:
    """Run a hybrid function on a CPU and on a GPU worker, and compare the results and the times.

    Parameters
    ----------
    function : hybrid function, or a ``partial`` of one
    *sample, **keywords
        Its arguments, for one call. Futures and Dask collections are computed first.
    rtol, atol : float, optional
        Values agree within ``atol + rtol * abs(cpu)``. By default integers must be equal, `rtol`
        is 1e-7 for float64, 1e-4 for float32 and 1e-2 for float16, and `atol` is `rtol` times the
        result's median magnitude.
    client : distributed.Client, optional
        By default the current one; with none, this process's GPU is used. Await the result if the
        client is asynchronous.

    Returns
    -------
    Agreement
        True if the bodies agree. It has ``differences``, ``speedup``, ``cpu_seconds``,
        ``gpu_seconds`` and ``emulated``. An exception in a body is one of the differences.

    Examples
    --------
    >>> dh.check(blur, image, sigma=2)
    gaussian_filter: the CPU and GPU bodies agree
    """
    for name, value in {"rtol": rtol, "atol": atol}.items():
        if value is not None and not (hasattr(value, "__float__") and value >= 0):
            raise ValueError(f"{name}={value!r} must be a number from 0.")
    hybrid = _hybrid_in(function)
    if not hybrid.has_cpu_body:
        raise ValueError(f"{hybrid.__name__} has only a GPU body, so there is nothing to compare.")
    bodies = [_kept_to(function, pool) for pool in ("cpu", "gpu")]
    judge = partial(_judge, funcname(function), rtol, atol)

    from distributed import default_client

    try:
        client = client or default_client()
    except ValueError:
        emulated = config.get("emulate-gpu")
        if not (emulated or hybrid.arrays in local_gpu().libraries):
            raise RuntimeError(
                _no_gpu(hybrid, "there is no cluster, nor such a GPU here")
            ) from None
        arguments = [_computed(value) for value in sample]
        keywords = {name: _computed(value) for name, value in keywords.items()}
        cpu, gpu = (_attempt(body, arguments, keywords) for body in bodies)
        return judge(cpu, gpu, emulated)
    return client.sync(_on_cluster, client, hybrid, bodies, sample, keywords, judge)


def _hybrid_in(function: Any) -> Hybrid:
    for inner in wrappers(function):
        if isinstance(inner, Hybrid):
            return inner
    raise TypeError(f"dh.check takes a function made by dh.hybrid, not {function!r}.")


def _kept_to(function: Any, pool: str) -> Callable[..., Any]:
    if isinstance(function, partial):
        return partial(_kept_to(function.func, pool), *function.args, **function.keywords)
    return function.on(pool)


def _computed(value: Any) -> Any:
    return compute(value)[0] if is_dask_collection(value) else value


def _no_gpu(hybrid: Hybrid, trouble: str) -> str:
    needs = f" that {hybrid.arrays} can use" if hybrid.arrays else ""
    return (
        f"dh.check needs a GPU{needs}, but {trouble}. Connect to a cluster with a worker started "
        "by `dask cuda worker` or `dask worker --resources GPU=1`. To try it without a GPU, set "
        "hybrid.emulate-gpu to true."
    )


class _Outcome(NamedTuple):
    value: Any = None
    seconds: float | None = None
    error: str | None = None


async def _on_cluster(
    client: Client,
    hybrid: Hybrid,
    bodies: list[Callable[..., Any]],
    sample: tuple[Any, ...],
    keywords: dict[str, Any],
    judge: Callable[[_Outcome, _Outcome, bool], Agreement],
) -> Agreement:
    devices: dict[str, Device] = await client.run(_device)
    gpus = sorted(worker for worker, each in devices.items() if hybrid.arrays in each.libraries)
    if not gpus:
        problems = "".join(f" ({w} {each.problem})" for w, each in devices.items() if each.problem)
        raise RuntimeError(_no_gpu(hybrid, f"no worker has one{problems}"))
    cpus = sorted(worker for worker, each in devices.items() if each.pool == "cpu") or gpus

    def started(value: Any) -> Any:
        return client.compute(value) if is_dask_collection(value) else value

    arguments = [started(value) for value in sample]
    keywords = {name: started(value) for name, value in keywords.items()}
    outcomes = []
    for body, worker in zip(bodies, (cpus[0], gpus[0]), strict=True):  # in turn, for fair times
        # As bytes, or the scheduler would learn the repeats as one call's duration.
        task = cloudpickle.dumps(body), arguments, keywords
        outcomes.append(await client.submit(check_body, *task, workers=[worker], pure=False))
    return await asyncio.to_thread(judge, outcomes[0], outcomes[1], devices[gpus[0]].emulated)


async def _device(dask_worker: Worker) -> Device:
    return await asyncio.to_thread(worker_device, dask_worker)


def check_body(pickled: bytes, args: list[Any], kwargs: dict[str, Any]) -> _Outcome:
    return _attempt(pickle.loads(pickled), args, kwargs)


def _attempt(body: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> _Outcome:
    def timed() -> tuple[Any, float]:
        own_args, own_kwargs = copy.deepcopy((args, kwargs))  # the body may write into them
        started = perf_counter()
        value = body(*own_args, **own_kwargs)
        value = convert(value, lambda leaf: leaf, drain=True)  # runs a generator
        return value, perf_counter() - started

    try:
        value, _ = timed()  # this one includes setup and compilation
        seconds, deadline = math.inf, perf_counter() + REPEAT_SECONDS
        for _ in range(REPEATS):
            seconds = min(seconds, timed()[1])
            if perf_counter() > deadline:
                break
    except Exception as error:
        return _Outcome(error=f"{type(error).__name__}: {error}")
    return _Outcome(convert(value, to_host, drain=True), seconds)


def _judge(
    name: str, rtol: float | None, atol: float | None, cpu: _Outcome, gpu: _Outcome, emulated: bool
) -> Agreement:
    outcomes = {"CPU": cpu, "GPU": gpu}
    found = [
        f"the {pool} body raised {each.error}" for pool, each in outcomes.items() if each.error
    ]
    found = found or differences(cpu.value, gpu.value, rtol, atol)
    return Agreement(name, tuple(found), cpu.seconds, gpu.seconds, emulated)
