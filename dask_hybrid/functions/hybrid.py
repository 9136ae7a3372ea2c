"""Functions that run on whichever device their worker has, and finding them again in a task."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, ClassVar, overload
from weakref import WeakSet

import numpy as np
from dask.tokenize import tokenize
from dask.utils import funcname

from dask_hybrid.core.graph.protocols import HoldsHybrids, TakesDeviceArrays, declares
from dask_hybrid.core.graph.walking import TaskWalker, reachable_from
from dask_hybrid.core.hashing.code import code_digest
from dask_hybrid.devices.libraries import LIBRARIES
from dask_hybrid.functions import setups
from dask_hybrid.functions.call import call
from dask_hybrid.functions.pickling import Sealed

if TYPE_CHECKING:
    from distributed import Client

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
        return call(self, (args, kwargs))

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

    def __copy__(self) -> Hybrid:
        twin = Hybrid.__new__(Hybrid)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Hybrid:
        return self  # as for any function; a copy would run its setup again

    def __dask_tokenize__(self) -> Any:
        bodies = [sealed and sealed.portable() for sealed in (self._cpu, self._gpu)]
        setup = self.setup and self.setup.token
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
        raise TypeError("dh.hybrid takes a plain function: write dask.delayed(dh.hybrid(f)).")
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
