"""Functions that the optimizer may measure, move and cache, and their source of randomness."""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, overload

import numpy as np
from dask.base import is_dask_collection
from dask.tokenize import normalize_token

from dask_hybrid.core.graph.protocols import HasNoSideEffects, TakesDeviceArrays
from dask_hybrid.functions.bodies import goes_by_reference
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.observing import in_other_threads, observer

Function = Callable[..., Any]
Input = str | os.PathLike[str] | Function
Inputs = Input | Iterable[Input] | None
After = Function | str | Iterable[Function | str] | None


class Step(TakesDeviceArrays, HasNoSideEffects):
    """A function together with what its author promises about it. Made by `step`."""

    def __init__(
        self,
        function: Function,
        movable: bool,
        random: bool,
        cache: bool | None,
        after: tuple[Predecessor, ...],
        inputs: tuple[Input, ...] | None,
    ) -> None:
        self.__name__ = name_of(function)
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", None) or __name__
        self.__doc__ = function.__doc__
        self.__wrapped__ = function
        self.movable = movable
        self.random = random
        self.cache = cache
        self.after = after
        self.inputs = inputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (recording := observer.get()) is not None:
            return recording.call_step(self, args, kwargs)
        for tell in () if self.inputs is None else in_other_threads:
            tell(self, args, kwargs)  # This thread may be working for a recording.
        result = self.__wrapped__(*args, **kwargs)
        if self.cache and any(map(_is_lazy, (result, *args, *kwargs.values()))):
            # By name, since the cache is in a higher package.
            cached = pkgutil.resolve_name("dask_hybrid.optimizer.persisting:result_of_step")
            return cached(self, result, args, kwargs)
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def gpu(self, body: Function | str) -> Step:
        """Give the hybrid function inside a GPU body of its own. Use it as a decorator."""
        self._hybrid("gpu").gpu(body)
        return self

    def on(self, pool: str) -> Step:
        """This step, kept to the ``"cpu"`` or the ``"gpu"`` pool."""
        kept = self._hybrid("on").on(pool)
        return Step(kept, self.movable, self.random, self.cache, self.after, self.inputs)

    def release(self, *args: Any, **kwargs: Any) -> Any:
        """Drop what the hybrid function's ``setup`` loaded."""
        return self._hybrid("release").release(*args, **kwargs)

    @property
    def forbids_caching(self) -> str | None:
        """Why nothing may be stored at or after it, if it says so."""
        if self.random or self.cache is False:
            return f"{self.__name__} {'is random' if self.random else 'has cache=False'}"
        return None

    def takes_device_arrays(self) -> bool:
        return isinstance(self.__wrapped__, Hybrid)

    def _hybrid(self, method: str) -> Hybrid:
        if not isinstance(self.__wrapped__, Hybrid):
            raise TypeError(
                f"{self.__name__}.{method}() needs a hybrid function; add @dh.hybrid to it."
            )
        return self.__wrapped__

    def __dask_tokenize__(self) -> Any:
        body = (self.__module__, self.__qualname__) if self._is_importable() else self.__wrapped__
        after = [each.name for each in self.after]
        token = "step", normalize_token(body), self.movable, self.random, self.cache, after
        return token if self.inputs is None else (*token, normalize_token(self.inputs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Step:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A decorated function's name now means the step, so the function cannot go by reference.
        if not isinstance(self.__wrapped__, Hybrid) and self._is_importable():
            return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
        return super().__reduce_ex__(protocol)

    def _is_importable(self) -> bool:
        found = sys.modules.get(self.__module__)
        for part in self.__qualname__.split("."):
            found = getattr(found, part, None)
        return found is self and goes_by_reference(self.__module__)

    def __repr__(self) -> str:
        return f"<step {self.__name__}>"


class Predecessor:
    """One entry of ``after=``.

    It is not callable and pickles as a name, so that a step neither carries the steps that it
    follows to the workers nor seems to call them.
    """

    def __init__(self, target: Function | str) -> None:
        self.name = target if isinstance(target, str) else name_of(target)
        self.target = None if isinstance(target, str) else target

    def __reduce__(self) -> tuple[Any, ...]:
        return Predecessor, (self.name,)

    def find(self, functions: Iterable[Function]) -> list[int]:
        """The positions of the `functions` that this names."""
        functions = list(functions)
        if self.target is None:
            return [i for i, each in enumerate(functions) if name_of(each) == self.name]
        # One function may be declared twice, so the very step that was named comes first.
        for target in wrappers(self.target):
            found = [i for i, f in enumerate(functions) if any(w is target for w in wrappers(f))]
            if found:
                return found
        return []


def wrappers(function: Any) -> Iterator[Any]:
    """`function` and what it wraps, through the wrappers that add no behaviour of the user's."""
    while function is not None:
        yield function
        if isinstance(function, Step | Hybrid):
            function = getattr(function, "__wrapped__", None)
        elif type(function) is partial:
            function = function.func
        else:
            function = function.__func__ if isinstance(function, MethodType) else None


def step_of(function: Any) -> Step | None:
    """The declarations that cover a call of `function`, if any."""
    return next((each for each in wrappers(function) if isinstance(each, Step)), None)


def name_of(function: Any) -> str:
    """The name by which the user knows `function`."""
    each = function
    for each in wrappers(function):
        if isinstance(name := getattr(each, "__name__", None), str):
            return name
    return type(each).__name__


@overload
def step(
    function: Function,
    /,
    *,
    movable: bool = ...,
    random: bool = ...,
    cache: bool | None = ...,
    after: After = ...,
    inputs: Inputs = ...,
) -> Step: ...
@overload
def step(
    *,
    movable: bool = ...,
    random: bool = ...,
    cache: bool | None = ...,
    after: After = ...,
    inputs: Inputs = ...,
) -> Callable[[Function], Step]: ...
def step(
    function: Function | None = None,
    /,
    *,
    movable: bool = False,
    random: bool = False,
    cache: bool | None = None,
    after: After = None,
    inputs: Inputs = None,
) -> Any:
    """Promise that a function's result depends only on its arguments and on what it reads.

    `optimize` may then run it on a sample to measure it, and skip it when a result is cached.
    It stays an ordinary function, and nothing is stored unless you ask.

    Parameters
    ----------
    function : callable
        Leave it out to get a decorator.
    movable : bool
        Accept any order among neighbouring movable steps, though the values may then differ.
    random : bool
        The result also depends on chance, so nothing is cached at or after this step.
    cache : bool, optional
        True stores this step's results under `optimize` and `stream`, and if it is called on a lazy
        collection, as `cache` does. False stores nothing at or after it, whoever asks.
    after : step, function, name, or several of them
        Steps that this one must follow wherever they are in the same pipeline.
    inputs : path, glob, URL, function, or a list of them
        The files that it reads out of Python's sight, as OpenCV, HDF5 and Arrow do. A function
        gets the step's arguments and returns such names. A cached result is computed again when
        one of them changes. ``inputs=[]`` says that there are none beside its arguments.

    Examples
    --------
    >>> @dh.step(movable=True, random=True, after=crop)
    ... def flip(image):
    ...     return image[:, ::-1] if dh.rng().random() < 0.5 else image

    >>> @dh.step(inputs=lambda path: [mask_of(path)])
    ... def load(path):
    ...     return cv2.imread(path), cv2.imread(mask_of(path))
    """
    if function is None:
        return partial(
            step, movable=movable, random=random, cache=cache, after=after, inputs=inputs
        )
    if not callable(function):
        raise TypeError(
            f"dh.step takes a function, not {function!r}. Its options are keywords, as in "
            "@dh.step(movable=True)."
        )
    if hasattr(type(function), "__dask_graph__"):
        raise TypeError("dh.step takes no delayed object: write dask.delayed(dh.step(f)).")
    name = name_of(function)
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"{name} is an async function, which cannot be a step.")
    options = {"movable": movable, "random": random, "cache": False if cache is None else cache}
    for option, value in options.items():
        if value not in (True, False):
            raise TypeError(f"{option}= must be True or False, not {value!r} (in step {name}).")
    predecessors = _predecessors(after, name)
    declared = checked_inputs(inputs, f"step {name}")
    if inner := step_of(function):  # Declaring it again lifts none of its restrictions.
        random = random or inner.random
        cache = inner.cache if cache is None else cache
        predecessors += inner.after
        if inner.inputs is not None:
            declared = (*inner.inputs, *(declared or ()))
    if random and cache:
        raise ValueError(
            f"Step {name} has both random=True and cache=True, but a cached result would repeat "
            "one draw for ever. Put cache=True on a step before it."
        )
    if isinstance(function, Step):
        function = function.__wrapped__
    cache = None if cache is None else bool(cache)
    return Step(function, bool(movable), bool(random), cache, predecessors, declared)


def _is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and is_dask_collection(value)


def checked_inputs(inputs: Any, where: str) -> tuple[Input, ...] | None:
    if inputs is None:
        return None
    several = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes)
    given = tuple(inputs) if several and not callable(inputs) else (inputs,)
    for each in given:
        if not (callable(each) or isinstance(each, str | os.PathLike)):
            raise TypeError(
                "inputs= takes paths, globs, URLs, or a function of the step's arguments that "
                f"returns them, not {each!r} (in {where})."
            )
    return given


def _predecessors(after: Any, name: str) -> tuple[Predecessor, ...]:
    if after is None:
        return ()
    several = isinstance(after, Iterable) and not (isinstance(after, str) or callable(after))
    targets = list(after) if several else [after]
    for i, target in enumerate(targets):
        if hasattr(type(target), "__dask_graph__"):  # dask.delayed(f) stands for f
            target = targets[i] = getattr(target, "__wrapped__", None)
        if not (callable(target) or isinstance(target, str)):
            raise TypeError(f"after= takes steps or their names, not {after!r} (in step {name}).")
    return tuple(map(Predecessor, targets))


_source: ContextVar[Seeded | None] = ContextVar("dask_hybrid.rng", default=None)


class Seeded:
    """A context in which `rng` depends on `seed` and `path`, and on nothing else.

    The stream enters one around each call of a step, with the epoch, the sample's identity and
    the step's position *as written* for a path. All are whole numbers from 0. Entering costs
    under a microsecond, since the generator is made on first use.

    Examples
    --------
    >>> with Seeded(seed, epoch, partition, position, step_index) as source:
    ...     value = flip(value)
    >>> source.used
    True
    """

    __slots__ = ("_generator", "_path", "_seed", "_token")

    def __init__(self, seed: int, *path: int) -> None:
        self._seed = seed
        self._path = path
        self._generator: np.random.Generator | None = None

    @property
    def used(self) -> bool:
        """Whether anything asked for the generator."""
        return self._generator is not None

    @property
    def generator(self) -> np.random.Generator:
        if self._generator is None:
            sequence = np.random.SeedSequence(self._seed, spawn_key=self._path)
            self._generator = np.random.default_rng(sequence)
        return self._generator

    def __enter__(self) -> Seeded:
        self._token = _source.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _source.reset(self._token)


def rng() -> np.random.Generator:
    """The NumPy generator that a random step should draw from.

    In `stream` it depends on the seed, the epoch, the sample and the step, and not on the worker
    or the plan, so a run can be repeated and resumed. Anywhere else it is fresh randomness.

    Examples
    --------
    >>> @dh.step(random=True)
    ... def noise(x):
    ...     return x + dh.rng().normal(size=x.shape)
    """
    if (recording := observer.get()) is not None:
        recording.note_draw("dh.rng()")
    source = _source.get()
    return np.random.default_rng() if source is None else source.generator
