"""Reductions over groups and rolling windows on the device, which xarray leaves to other packages.

flox's own code finds the groups and combines the chunks. Only its kernels, and bottleneck's, are
NumPy's or C's alone, and these take their place. They get CuPy's arrays, by NumPy's protocols.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from dask_hybrid.devices.acceleration.rules import Refused, without_infinity
from dask_hybrid.devices.containers import package_of

FIRST_STEPS = ("chunk_reduce", "_reduce_blockwise")  # flox's functions of a chunk and its labels
_REDUCTIONS = frozenset(
    {skip + name for skip in ("", "nan") for name in ("sum", "mean", "min", "max", "var", "std")}
    | {"nanlen", "count"}
)


def plans_in(arguments: Iterable[Any]) -> list[str]:
    """The names of the reductions that a step of flox's is given. Others than ours are refused."""
    names = []
    for argument in arguments:
        if hasattr(argument, "simple_combine"):  # an Aggregation
            parts = (*argument.numpy, *argument.simple_combine, argument.finalize)
            functions = (getattr(part, "func", part) for part in filter(callable, parts))
            modules = {str(getattr(function, "__module__", None)) for function in functions}
            is_floxs = all(module.startswith(("flox.", "numpy")) for module in modules)
            names.append(argument.name if is_floxs and package_of(argument) == "flox" else "custom")
        elif isinstance(argument, str) and argument not in ("flox", "numpy", "numba", "numbagg"):
            names.append(argument)
    for name in set(names) - _REDUCTIONS:
        raise Refused(f"a grouped {name} reduction has no counterpart on the GPU", lasting=False)
    return names


def first_step(step: Any, run: Any, array: Any, by: Any, *, engine: str, **options: Any) -> Any:
    """A call of one of the `FIRST_STEPS`, whose kernels `run` stands in for."""
    if "agg" in options:
        options["agg"] = plan = copy.copy(options["agg"])
        plan.numpy = tuple(_kernels(plan.numpy, run, engine))
    elif all(map(_is_usual_part, options["func"], options["fill_value"])):
        options["func"] = tuple(_kernels(options["func"], run, engine))
    else:
        raise Refused("a grouped custom reduction has no counterpart on the GPU", lasting=False)
    return step(array, by, engine="numpy", **options)  # with which it sorts nothing itself


def _is_usual_part(reduction: Any, fill_value: Any) -> bool:
    """Whether flox's own aggregations ask this of a chunk, whose step is not told which asks."""
    if reduction in ("sum", "nansum", "nanlen"):
        return fill_value == 0
    return callable(reduction) or reduction in ("min", "max", "nanmin", "nanmax")


def _kernels(reductions: Iterable[Any], run: Any, engine: str) -> Iterator[Callable[..., Any]]:
    for each in reductions:
        if not isinstance(each, str):
            is_partial = each.func.__name__ == "var_chunk"
            yield partial(_variance, run, is_partial, engine, **each.keywords)
        elif each.removeprefix("nan") in ("sum", "mean", "min", "max", "len"):
            yield partial(_kernel, run, each)
        else:  # such as a variance that is asked for by name
            raise Refused(f"a grouped {each} has no counterpart on the GPU", lasting=False)


def _kernel(run: Any, name: str, labels: Any, array: Any, **options: Any) -> Any:
    return run(array, _by_length(labels), name, **options)


def _variance(
    run: Any,
    is_partial: bool,
    engine: str,
    labels: Any,
    array: Any,
    *,
    skipna: bool,
    size: int,
    dtype: Any,
    ddof: float = 0,
    std: bool = False,
    fill_value: Any = None,
) -> Any:
    """flox's sums of squared deviations, of values and of counts, or what it makes of them."""
    reduce = partial(run, array, _by_length(labels), size=size, fill_value=0)
    skip = "nan" if skipna else ""
    squares, counts = reduce(f"{skip}squares", dtype=dtype), reduce("nanlen", dtype=np.int64)
    if not is_partial:
        variance = np.where(counts < ddof, np.nan, squares / (counts - ddof)).astype(dtype)
        return np.sqrt(variance) if std else variance
    counts = counts.astype(dtype) if engine == "flox" else counts
    parts = squares, reduce(f"{skip}sum", dtype=dtype), counts
    return import_module("flox.multiarray").MultiArray(parts)


def _by_length(labels: np.ndarray) -> Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]:
    """Gives the groups of each length, with a row of positions for each.

    A calendar has few lengths, so hundreds of groups take a few kernels, and no atomic operations.
    """
    order, lengths = np.argsort(labels, kind="stable"), np.bincount(labels)
    starts = np.cumsum(lengths) - lengths

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for length in np.unique(lengths[lengths > 0]):
            groups = np.flatnonzero(lengths == length)
            yield groups, order[starts[groups, None] + np.arange(length)]

    return batches


def reduce_groups(
    array: Any, batches: Any, name: str, *, size: int, dtype: Any, fill_value: Any
) -> Any:
    """One of flox's reductions along the last axis. A group with no member gets `fill_value`."""
    computed = float if name.endswith(("mean", "squares")) else array.dtype
    if name != "nanlen" and np.dtype(dtype).kind != "f" and not np.can_cast(computed, dtype):
        raise Refused("CUDA casts floats and wider integers differently", lasting=False)
    if name in ("nanmin", "nanmax"):  # flox's engines themselves disagree
        without_infinity(array)
    result = np.full_like(array, fill_value, dtype, shape=(*array.shape[:-1], size))
    for groups, positions in batches():
        result[..., groups] = _reduce(array[..., positions], name, dtype, fill_value)
    return result


def _reduce(values: Any, name: str, dtype: Any, fill_value: Any) -> Any:
    operation = name.removeprefix("nan")
    skips = name != operation and values.dtype.kind == "f"

    def valid(array: Any, otherwise: float) -> Any:
        return np.where(np.isnan(array), otherwise, array) if skips else array

    if operation == "sum":
        return valid(values, 0).sum(-1, dtype)
    count = values.shape[-1] - np.isnan(values).sum(-1) if skips else values.shape[-1]
    if operation == "len":
        return count
    if operation in ("min", "max"):
        extreme = getattr(valid(values, np.inf if operation == "min" else -np.inf), operation)(-1)
        return np.where(count > 0, extreme, fill_value) if skips else extreme
    mean = valid(values, 0).sum(-1, np.float64) / count
    if operation == "mean":
        return mean
    return valid(np.square(values - mean[..., None]), 0).sum(-1)


def moving(
    name: str, a: Any, window: int, min_count: int | None = None, axis: int = -1, **options: Any
) -> Any:
    """bottleneck's function of that name. Windows of doubling widths are merged, in log2 passes."""
    name = name.removeprefix("move_")
    ddof = options.pop("ddof", 0) if name in ("var", "std") else 0
    min_count = window if min_count is None else min_count
    if options or not 0 <= ddof < min_count <= window <= a.shape[axis]:
        raise Refused("bottleneck has rules of its own for such arguments", lasting=False)
    a = np.moveaxis(a, axis, 0)
    padded = np.full_like(a, np.nan, shape=(window - 1 + len(a), *a.shape[1:]))
    padded[window - 1 :] = a
    is_there = ~np.isnan(padded)
    spans = [is_there.astype(np.int32), padded]
    if name not in ("min", "max"):
        spans[1] = np.where(is_there, padded, 0)
    if name in ("var", "std"):  # a count, a mean, and a sum of squared deviations
        spans[1:] = spans[1].astype(float), np.zeros_like(padded, float)
    whole, covered = None, 0
    for width in (2**bit for bit in range(int(window).bit_length())):
        if window & width:
            piece = [each[covered : covered + len(a)] for each in spans]
            whole, covered = _merge(name, whole, piece) if whole else piece, covered + width
        if 2 * width <= window:
            spans = _merge(name, [x[:-width] for x in spans], [x[width:] for x in spans])
    assert whole is not None
    count, result = whole[0], whole[-1]
    if name in ("mean", "var", "std"):
        result = result / (count - ddof)
    result = np.where(count >= min_count, result, np.nan).astype(a.dtype, copy=False)
    return np.moveaxis(np.sqrt(result) if name == "std" else result, 0, axis)


def _merge(name: str, left: list[Any], right: list[Any]) -> list[Any]:
    count = left[0] + right[0]
    if name not in ("var", "std"):
        return [count, {"min": np.fmin, "max": np.fmax}.get(name, np.add)(left[1], right[1])]
    gap = right[1] - left[1]
    shift = gap * (right[0] / np.maximum(count, 1))
    return [count, left[1] + shift, left[2] + right[2] + gap * shift * left[0]]
