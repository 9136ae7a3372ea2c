"""Functions that run on whichever device their worker has.

`hybrid` declares one, `_call` chooses its body where it is called, and `Finder` finds it in a task.
"""

from __future__ import annotations

import copy
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FrameType
from typing import TYPE_CHECKING, Any, ClassVar, overload
from weakref import WeakSet

import numpy as np
from dask.base import is_dask_collection
from dask.tokenize import normalize_token, tokenize
from dask.utils import funcname

from dask_hybrid.core import config
from dask_hybrid.core.display import warn_once
from dask_hybrid.core.graph.protocols import (
    HasNoSideEffects,
    HoldsHybrids,
    TakesDeviceArrays,
    declares,
)
from dask_hybrid.core.graph.walking import TaskWalker, reachable_from
from dask_hybrid.core.hashing.code import code_digest
from dask_hybrid.devices.acceleration.operations import twin_of
from dask_hybrid.devices.calls import Arguments, BodyCall, run
from dask_hybrid.devices.current import (
    current_worker,
    local_gpu,
    note,
    running,
    running_key,
    send,
    worker_device,
)
from dask_hybrid.devices.errors import MoveToCPU, is_out_of_memory
from dask_hybrid.devices.gpu import GPU, gpu_of
from dask_hybrid.devices.libraries import LIBRARIES, is_instance
from dask_hybrid.functions import setups
from dask_hybrid.functions.bodies import GPU_PACKAGES, Sealed

if TYPE_CHECKING:
    from distributed import Client, Worker

logger = logging.getLogger(__name__)

# Where Dask and xarray call a function on made-up input, to learn the type of its result.
_INFERRERS = {"compute_meta", "apply_infer_dtype", "emulate", "_emulate", "infer_template"}

Body = Callable[..., Any]
_UNSET: Any = object()


class Hybrid(TakesDeviceArrays):
    """A function with a body for the CPU, the GPU or both. Made by `hybrid`."""

    # Those in this process. A scheduler that has none need not search its tasks.
    alive: ClassVar[WeakSet[Hybrid]] = WeakSet()

    def __new__(cls, *args: Any, **kwargs: Any) -> Hybrid:
        function = super().__new__(cls)
        cls.alive.add(function)
        return function

    def __init__(
        self,
        cpu: Body | None,
        gpu: Body | str | None,
        arrays: str | None,
        setup: Body | None,
        cpu_copies: int | None,
    ) -> None:
        named = gpu if cpu is None else cpu
        name = re.split("[.:]", named)[-1] if isinstance(named, str) else funcname(named)
        self.__name__ = name
        self.__qualname__ = getattr(named, "__qualname__", name)
        self.__module__ = getattr(named, "__module__", None) or __name__
        self.__doc__ = None if isinstance(named, str) else named.__doc__
        self.arrays = arrays
        self.setup = None if setup is None else setups.Setup(Sealed(setup, "setup"))
        self.cpu_copies = cpu_copies
        self.pool: str | None = None  # the pool that it is kept to
        self.wraps_step = declares(cpu, HasNoSideEffects)  # known without loading the body
        self._cpu = None if cpu is None else Sealed(cpu, "cpu")
        self._gpu: Sealed | None = None  # None: the CPU body serves both
        self.code = code_digest(cpu, None, arrays)
        if gpu is not None:
            self.gpu(gpu)
        if cpu is None:
            self.pool = "gpu"
        # Dask reads these to pass partition_info= and the like, also where no body can be loaded.
        signature = _signature(named, skip_first=setup is not None)
        self._parameters = tuple((p.name, int(p.kind)) for p in signature.parameters.values())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, (args, kwargs))

    def gpu(self, body: Body | str) -> Hybrid:
        """Give the function a GPU body of its own. Use it as a decorator."""
        if isinstance(body, str):
            if not re.fullmatch(r"\w+(\.\w+)*[:.]\w+(\.\w+)*", body := body.strip()):
                raise ValueError(f'gpu={body!r} names no function; write it as "module:function".')
        elif not callable(body):
            raise TypeError(f'The GPU body must be a function or "module:function", not {body!r}.')
        _check_plain(body)
        self._gpu = Sealed(body, "gpu")
        self.code = code_digest(self.cpu_body, body, self.arrays)
        return self

    def on(self, pool: str) -> Hybrid:
        """This function, kept to the ``"cpu"`` or the ``"gpu"`` pool, also when Dask fuses it."""
        pool = _pool(pool)
        if pool == "cpu" and not self.has_cpu_body:
            raise ValueError(f"{self.__name__} has no CPU body; give it one with cpu=.")
        kept = copy.copy(self)
        kept.pool = pool
        return kept

    def release(self, client: Client | None = None, *, pool: str | None = None) -> Any:
        """Drop what ``setup`` loaded, here and on the cluster. The next call loads it again.

        Parameters
        ----------
        client : distributed.Client, optional
            By default the current one, if any. Await the result if it is asynchronous.
        pool : "cpu" or "gpu", optional
            Drop only the copies on that device.
        """
        if self.setup is None:
            raise ValueError(f"{self.__name__} has no setup=, so there is nothing to release.")
        devices = {None: ("cpu", "cuda"), "cpu": ("cpu",), "gpu": ("cuda",)}[pool and _pool(pool)]
        setups.release(self.setup.family, devices)
        from distributed import default_client

        try:
            client = client or default_client()
        except ValueError:
            return None
        return client.sync(setups.release_on_workers, client, self.setup.family, devices)

    @property
    def has_cpu_body(self) -> bool:
        return self._cpu is not None

    @property
    def has_gpu_body(self) -> bool:
        """Whether it has one apart from the CPU body."""
        return self._gpu is not None

    @property
    def cpu_body(self) -> Body | None:
        """Loaded on first use, which imports what it needs."""
        return self._cpu.load() if self._cpu else None

    @property
    def gpu_body(self) -> Body:
        """Loaded on first use, which imports what it needs."""
        body = self._gpu.load() if self._gpu else self.cpu_body
        assert body is not None
        return body

    def parts(self) -> tuple[Any, ...]:
        """Everything that decides its result. The GPU body may be a ``"module:name"``."""
        gpu = self._gpu and self._gpu.source
        setup = self.setup and self.setup.load.load()
        return self.cpu_body, gpu, self.arrays, self.pool, setup

    @property
    def __wrapped__(self) -> Body:
        body = self.cpu_body if self._cpu else self._gpu and self._gpu.source
        if not callable(body):
            raise AttributeError("__wrapped__")
        return body

    @property
    def __signature__(self) -> inspect.Signature:
        sealed = self._cpu or self._gpu
        if sealed and callable(sealed.source):
            return _signature(sealed.source, skip_first=self.setup is not None)
        return inspect.Signature([inspect.Parameter(*each) for each in self._parameters])  # type: ignore[arg-type]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Hybrid:
        return self  # as for any function; a copy would run its setup again

    def __dask_tokenize__(self) -> Any:
        token = self.setup and self.setup.renewed_token()  # A new graph is being built.
        try:
            bodies = [sealed and sealed.portable() for sealed in (self._cpu, self._gpu)]
        except Exception:
            bodies = []
        if not bodies or (self.setup and not token):  # A local scheduler needs no pickle.
            return "hybrid", normalize_token(self.parts())
        # Keys stay the same from run to run: a stream's state may name those of persisted data.
        setup = token and token.rpartition("+")[0]
        return "hybrid", tokenize(*bodies), setup, self.arrays, self.pool, self.cpu_copies

    def __repr__(self) -> str:
        return f"<hybrid function {self.__name__}{f' on {self.pool}' if self.pool else ''}>"


def _signature(body: Any, *, skip_first: bool) -> inspect.Signature:
    try:
        return inspect.signature(partial(body, None) if skip_first else body)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def _check_plain(body: Any) -> None:
    if hasattr(type(body), "__dask_graph__"):
        raise TypeError("dh.hybrid takes no delayed object: write dask.delayed(dh.hybrid(f)).")
    if inspect.iscoroutinefunction(body):
        raise TypeError(f"{funcname(body)} is an async function, which cannot be hybrid.")


def _pool(name: Any) -> str:
    word = str(name).strip().lower()
    if word not in ("cpu", "gpu", "cuda"):
        raise ValueError(f'{name!r} is not a pool; use "cpu" or "gpu".')
    return "cpu" if word == "cpu" else "gpu"


@overload
def hybrid(
    cpu: Body | None,
    gpu: Body | str | None = ...,
    *,
    arrays: str | None = ...,
    setup: Body | None = ...,
    cpu_copies: int | None = ...,
) -> Hybrid: ...
@overload
def hybrid(
    *,
    gpu: Body | str | None = ...,
    arrays: str | None = ...,
    setup: Body | None = ...,
    cpu_copies: int | None = ...,
) -> Callable[[Body], Hybrid]: ...
def hybrid(
    cpu: Body | None = _UNSET,
    gpu: Body | str | None = None,
    *,
    arrays: str | None = "cupy",
    setup: Body | None = None,
    cpu_copies: int | None = None,
) -> Any:
    """Make a function that runs on whichever device its worker has.

    On a GPU worker its arguments move to the GPU, and its result stays there
    until the host needs it.
    `HybridScheduler` decides which worker that is. Anywhere else it is an ordinary function.

    Parameters
    ----------
    cpu : callable or None
        The CPU body, which also serves the GPU unless `gpu` is given. None means GPU only.
        Leave it out to get a decorator.
    gpu : callable or "module:function", optional
        The GPU body. It is loaded only on GPU workers.
    arrays : "cupy", "torch", "cudf" or None
        What the arguments become. None passes arguments and results as they are.
    setup : callable, optional
        ``setup(dh.device())`` runs once in each process, for each run of your script. Its
        result is the body's first argument.
    cpu_copies : int, optional
        The most CPU worker processes that may run `setup`.

    Examples
    --------
    >>> @dh.hybrid
    ... def norm(x):
    ...     return (x**2).sum(axis=1) ** 0.5
    >>> blur = dh.hybrid(cpu=ndimage.gaussian_filter, gpu="cupyx.scipy.ndimage:gaussian_filter")
    """
    spelt = arrays if arrays is None else str(arrays).strip().lower().replace("pytorch", "torch")
    if spelt not in LIBRARIES:
        raise ValueError(f'arrays={arrays!r} is unknown; use "cupy", "torch", "cudf" or None.')
    if setup is not None and not callable(setup):
        raise TypeError(f"setup= must be a function of the device, not {type(setup).__name__}.")
    if cpu_copies is not None and (setup is None or type(cpu_copies) is not int or cpu_copies < 0):
        raise ValueError("cpu_copies= must be a whole number from 0, and needs setup=.")
    if cpu is _UNSET:
        return partial(hybrid, gpu=gpu, arrays=spelt, setup=setup, cpu_copies=cpu_copies)
    if cpu is None and gpu is None:
        raise TypeError("A hybrid function needs a body: give cpu=, gpu= or both.")
    if cpu is not None and not callable(cpu):
        raise TypeError(
            f"The CPU body must be a function, not {type(cpu).__name__}. For a function with a "
            'GPU body only write dh.hybrid(cpu=None, gpu=...); to choose a pool, f.on("gpu").'
        )
    _check_plain(cpu)
    return Hybrid(cpu, gpu, spelt, setup, cpu_copies)


def _call(function: Hybrid, arguments: Arguments) -> Any:
    worker = current_worker()
    if worker is None and not running.pool:
        _warn_of_collections(function, arguments)
    # One that is called by another's body follows it, unless it is kept to a pool itself.
    pool = function.pool or running.pool
    if (function.setup or pool == "gpu") and not running.pool and (inferrer := _inferrer()):
        return _infer(function, arguments, inferrer)
    if pool == "cpu" or (pool is None and worker is None):
        return _run(function, "cpu", "cpu", arguments)
    if running.pool == "gpu" and running.device == "cpu":  # emulated, or inferring
        return _run(function, "gpu", "cpu", arguments)
    if worker is None and config.get("emulate-gpu"):
        return _run(function, "gpu", "cpu", arguments)
    here = local_gpu() if worker is None else worker_device(worker)
    if function.arrays in here.libraries:
        if running.pool == "gpu":  # the outermost body was launched, and deals with errors
            return _run(function, "gpu", "cuda", arguments)
        return _call_on_gpu(function, arguments, worker)
    if function.pool == "gpu":
        _object_to_cpu(function, worker)
    return _run(function, "cpu", "cpu", arguments)


def _warn_of_collections(function: Hybrid, arguments: Arguments) -> None:
    args, kwargs = arguments
    if any(map(is_dask_collection, (*args, *kwargs.values()))):
        warnings.warn(
            f"{function.__name__} was called on a whole Dask collection, so its body runs here and "
            "now, and dh.hybrid has no effect. Apply it to each chunk, with map_blocks, "
            "map_partitions, delayed or xarray's apply_ufunc. If it only uses array operations, "
            "register dh.HybridScheduler(accelerate=True), which needs no dh.hybrid.",
            stacklevel=4,
        )


def _object_to_cpu(function: Hybrid, worker: Worker | None) -> None:
    name, needs = function.__name__, f" with {function.arrays}" if function.arrays else ""
    if worker is None:
        trouble = (
            f"{name} is for the GPU, and this process has none that it can use{needs}. "
            "Run it on a cluster with a GPU worker."
        )
    else:
        trouble = (
            f"{name} is for the GPU but landed on {worker.address}, which has none that it can "
            f"use{needs}. Register dh.HybridScheduler(), which keeps it on GPU workers."
        )
    if not function.has_cpu_body:
        raise RuntimeError(f"{trouble} Or give it a CPU body with cpu=.")
    warn_once(logger, f"{trouble} Its CPU body runs instead.")


def _infer(function: Hybrid, arguments: Arguments, inferrer: FrameType) -> Any:
    """Answer Dask's question for the type of the result, if at all possible without a GPU."""
    if function.setup and inferrer.f_locals.get("_dtype") is not None:
        # Dask has the dtype and does without the rest, which is not worth loading a model for.
        raise NotImplementedError
    if function.has_cpu_body:
        return _run(function, "cpu", "cpu", arguments)
    try:
        return _run(function, "gpu", "cpu", arguments)
    except Exception as error:
        if function.arrays in local_gpu().libraries:
            return _run(function, "gpu", "cuda", arguments)
        raise RuntimeError(
            f"The type of {function.__name__}'s result cannot be inferred without a GPU, since it "
            f"has no CPU body and its GPU body fails on host arrays ({error}). "
            "Pass dtype= or meta=."
        ) from error


def _call_on_gpu(function: Hybrid, arguments: Arguments, worker: Worker | None) -> Any:
    """Run the GPU body, and the CPU body if that fails and the function may leave the GPU."""
    gpu = gpu_of(worker)
    load = partial(_body, function, "gpu", "cpu" if gpu.emulated else "cuda")
    call = BodyCall(load, arguments, LIBRARIES[function.arrays], function.code)
    if function.pool is not None:
        return call.result()
    gpu.failing.update(call.task.hints.failing)
    # Uploading a masked array would silently drop its mask.
    drops_masks = function.arrays == "cupy" and not gpu.emulated
    has_masks = drops_masks and any(isinstance(leaf, np.ma.MaskedArray) for leaf in call.given)
    if function.code in gpu.failing or gpu.is_lost or has_masks:
        return _on_cpu_instead(function, call)
    try:
        return call.result()
    except Exception as error:
        if not is_out_of_memory(error):
            return _after_error(function, call, error, worker)
        if worker is not None:
            send(worker, "out-of-memory", key=running_key())
        _require_repeatable(function, call, error)
    if running.task and running.task.hints.movable and not running.task.has_side_effects:
        raise MoveToCPU
    return _on_cpu_instead(function, call)


def _after_error(function: Hybrid, call: BodyCall, error: Exception, worker: Worker | None) -> Any:
    """The CPU body's result, if the fault may be the GPU's. Otherwise `error` is raised."""
    gpu = call.task.gpu
    if worker is None or is_instance(error, "distributed", "Reschedule"):
        raise error
    if gpu.is_lost and running.task:
        # Its inputs may be lost with the device, so the task starts again elsewhere.
        if gpu.suspects == {running.task.key} and gpu.falls_back:
            _keep_on_cpu(function, error, gpu, worker)
            raise MoveToCPU
        raise error
    if gpu.emulated and _lacks_gpu_package(error):
        _require_repeatable(function, call, error)
        warn_once(
            logger,
            f"An emulated GPU cannot import what the GPU body of {function.__name__} needs, "
            "so it runs the CPU body.",
        )
        return _run(function, "cpu", "cpu", call.arguments())
    # An emulated GPU has just run the CPU body, unless there is another.
    if (gpu.emulated and not function.has_gpu_body) or not gpu.falls_back:
        raise error
    _require_repeatable(function, call, error)
    try:
        result = _on_cpu_instead(function, call)
    except Exception as on_cpu:
        raise on_cpu from None  # so the fault is not the GPU's, and this is what plain Dask raises
    _keep_on_cpu(function, error, gpu, worker)
    return result


def _require_repeatable(function: Hybrid, call: BodyCall, error: Exception) -> None:
    if not call.can_repeat():
        error.add_note(
            f"{function.__name__} failed on the GPU. Its CPU body was not tried, since an argument "
            "may have been changed or used up by then. Pass such objects' data as arrays, load "
            'them with setup=, or keep the function to the CPU with .on("cpu").'
        )
        raise error


def _on_cpu_instead(function: Hybrid, call: BodyCall) -> Any:
    note(fallback=1)
    return _run(function, "cpu", "cpu", call.arguments())


def _keep_on_cpu(function: Hybrid, error: Exception, gpu: GPU, worker: Worker) -> None:
    if function.code in gpu.failing:
        return
    gpu.failing.add(function.code)
    message = (
        f"{function.__name__} failed on the GPU, so it runs on the CPU from now on "
        f"({type(error).__name__}: {error}). {_remedy(function, error)} "
        'To get the error instead, set hybrid.gpu.on-error to "raise".'
    )
    logger.warning("%s", message)
    # The scheduler warns once for all workers. Without our worker plugin, none may be listening.
    untold = message if running.task else None
    send(worker, "gpu-error", key=running_key(), code=function.code, message=untold)
    if untold is None:
        worker.log_event("warn", message)  # Dask's clients raise these as warnings


def _remedy(function: Hybrid, error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install what its GPU body needs on the GPU workers, or correct the name."
    if function.arrays == "cudf":
        return "Convert the columns that cuDF lacks a type for, or give it a GPU body with @f.gpu."
    if isinstance(error, TypeError) and not function.has_gpu_body:
        return (
            "Pass the NumPy arrays that it uses as arguments, so that they move too, or give it "
            "a GPU body with @f.gpu (cupyx.scipy has most of SciPy)."
        )
    return "Find the fault with dh.check, and mend the GPU body or give it one with @f.gpu."


def _lacks_gpu_package(error: Exception) -> bool:
    return isinstance(error, ImportError) and str(error.name).partition(".")[0] in GPU_PACKAGES


def _run(function: Hybrid, pool: str, device: str, arguments: Arguments) -> Any:
    body, library = _body(function, pool, device), LIBRARIES[function.arrays]
    return run(body, arguments, library, pool, device, stateful=function.setup is not None)


def _body(function: Hybrid, pool: str, device: str) -> Callable[..., Any]:
    body = function.cpu_body if pool == "cpu" else function.gpu_body
    assert body is not None
    if device == "cuda" and function.arrays == "cupy" and not function.has_gpu_body:
        body = twin_of(body)
    return partial(body, function.setup.value(device)) if function.setup else body


def _inferrer() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in _INFERRERS:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in ("dask", "xarray"):
                return frame
    return None


def hybrids_in(task: Any) -> tuple[Hybrid, ...]:
    """The hybrid functions that a task or a callable would call.

    Annotations do not survive Dask's optimisation, so the task itself is searched.
    """
    return Finder().search(task)


class Finder(TaskWalker):
    """Searches many tasks, and each callable that they share once. Keep it for one graph only."""

    ignored = TaskWalker.ignored | {type, BuiltinFunctionType, np.ufunc}

    def __init__(self) -> None:
        self._found: dict[Hybrid, None] = {}
        # By id. Each callable is kept alive, so that its id is not used again.
        self._searched: dict[int, tuple[Any, dict[Hybrid, None]]] = {}

    def search(self, task: Any) -> tuple[Hybrid, ...]:
        self._found = {}
        self.walk((task,))
        return tuple(self._found)

    def visit(self, item: Any, depth: int) -> None:
        if searched := self._searched.get(id(item)):
            self._found.update(searched[1])
        elif isinstance(item, Hybrid):
            self._found[item] = None
        elif depth and callable(item):
            outer, self._found = self._found, {}
            self._searched[id(item)] = item, self._found  # Recursion ends here.
            inside = item.hybrids if declares(item, HoldsHybrids) else reachable_from(item)
            self.walk(inside, depth - 1)
            outer.update(self._found)
            self._found = outer
