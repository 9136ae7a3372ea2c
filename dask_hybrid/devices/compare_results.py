"""How the results of a CPU and a GPU body differ."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dask_hybrid.devices.containers import is_lazy
from dask_hybrid.devices.libraries import is_instance

MOST = 20  # differences listed
_RTOL = {2: 1e-2, 4: 1e-4}  # by the bytes of a float; 1e-7 for wider ones


def differences(cpu: Any, gpu: Any, rtol: float | None, atol: float | None) -> list[str]:
    """One line for each difference in type, shape, dtype or value."""
    found = list(islice(_compare("result", cpu, gpu, rtol, atol), MOST + 1))
    return found if len(found) <= MOST else [*found[:MOST], "and more"]


def _both(path: str, what: str, cpu: Any, gpu: Any) -> str:
    return f"{path}: {what} is {cpu} on the CPU and {gpu} on the GPU"


def _compare(path: str, cpu: Any, gpu: Any, *tolerance: float | None) -> Iterator[str]:
    if is_lazy(cpu) and is_lazy(gpu):
        cpu, gpu = list(cpu), list(gpu)
    is_numbers = all(isinstance(x, np.ndarray | np.generic | numbers.Number) for x in (cpu, gpu))
    scalars = isinstance(cpu, np.generic) and isinstance(gpu, np.generic)
    # By name, as classes from a script are rebuilt on each worker.
    names = [
        f"{type(x).__module__}.{type(x).__name__}".removeprefix("builtins.") for x in (cpu, gpu)
    ]
    if names[0] != names[1] and not scalars:  # a scalar's type is reported as its dtype
        yield _both(path, "type", *names)
        if not is_numbers:
            return
    if is_numbers:
        yield from _compare_arrays(path, np.asanyarray(cpu), np.asanyarray(gpu), *tolerance)
    elif (ours := _parts(cpu)) is not None and (theirs := _parts(gpu)) is not None:
        if isinstance(cpu, tuple | list) and len(cpu) != len(gpu):
            yield _both(path, "length", len(cpu), len(gpu))
            return
        for name in ours | theirs:
            if name in ours and name in theirs:
                yield from _compare(path + name, ours[name], theirs[name], *tolerance)
            else:
                yield f"{path}{name}: only the {'CPU' if name in ours else 'GPU'} body returns it"
    elif not _equal(cpu, gpu):
        yield _both(path, "value", f"{cpu!r:.80}", f"{gpu!r:.80}")


def _equal(cpu: Any, gpu: Any) -> bool:
    try:
        return cpu is gpu or bool(cpu == gpu) or bool(cpu != cpu and gpu != gpu)
    except (TypeError, ValueError, RuntimeError):
        return False


def _parts(value: Any) -> dict[str, Any] | None:
    """What a container holds, by the text that reaches it."""
    is_a = partial(is_instance, value)
    if is_a("pandas", "DataFrame"):
        columns = {f"[{name!r}]": column.array for name, column in value.items()}
        if len(columns) < value.shape[1]:  # some share a name
            columns = {f".iloc[:, {i}]": value.iloc[:, i].array for i in range(value.shape[1])}
        return {".columns": list(value.columns), ".index": value.index, **columns}
    if is_a("pandas", "Series"):
        return {".name": value.name, ".index": value.index, ".array": value.array}
    if is_a("pandas", "Index"):
        return {".names": list(value.names), ".to_numpy()": value.to_numpy()}
    if is_a("pandas.api.extensions", "ExtensionArray"):
        if is_a("pandas.arrays", "NumpyExtensionArray"):
            return {"": value.to_numpy()}
        return {".dtype": str(value.dtype), "": value.to_numpy()}
    if is_a("xarray", "Variable"):
        return {".dims": value.dims, "": value.to_numpy()}
    if is_a("xarray", "DataArray"):
        return {".name": value.name, "": value.variable, ".coords": dict(value.coords.variables)}
    if is_a("xarray", "Dataset"):
        return {"": dict(value.variables)}
    if is_a("flox.multiarray", "MultiArray"):
        return {".arrays": tuple(value.arrays)}
    if is_a("scipy.sparse", "sparray", "spmatrix"):
        return {"": value.toarray()}
    if is_a("torch", "Tensor"):
        dense = value.detach().cpu().to_dense()
        return {".dtype": value.dtype, "": (dense.float() if dense.itemsize < 4 else dense).numpy()}
    if isinstance(value, Mapping):
        return {f"[{name!r}]": part for name, part in value.items()}
    if isinstance(value, tuple | list):
        return {f"[{i}]": part for i, part in enumerate(value)}
    if dataclasses.is_dataclass(type(value)):
        return {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _compare_arrays(
    path: str,
    cpu: np.ndarray,
    gpu: np.ndarray,
    rtol: float | None = None,
    atol: float | None = None,
) -> Iterator[str]:
    if cpu.dtype != gpu.dtype:
        yield _both(path, "dtype", cpu.dtype, gpu.dtype)
    if cpu.shape != gpu.shape:
        yield _both(path, "shape", cpu.shape, gpu.shape)
        return
    masks = np.ma.getmaskarray(cpu), np.ma.getmaskarray(gpu)
    cpu, gpu = np.asarray(cpu), np.asarray(gpu)
    if cpu.dtype.kind in "biufc" and gpu.dtype.kind in "biufc":
        wrong, gap, limit = _out_of_tolerance(cpu, gpu, rtol, atol)
    elif cpu.dtype == object and gpu.dtype == object:
        pairs = zip(cpu.flat, gpu.flat, strict=True)
        unequal = [any(_compare("", ours, theirs, rtol, atol)) for ours, theirs in pairs]
        wrong, gap, limit = np.array(unequal, bool).reshape(cpu.shape), None, ""
    elif cpu.dtype.kind == gpu.dtype.kind and cpu.dtype.names == gpu.dtype.names:
        wrong, gap, limit = (cpu != gpu) & ((cpu == cpu) | (gpu == gpu)), None, ""
    else:
        return
    if masks[0].dtype == bool:  # a record array's is a record array
        wrong = np.where(masks[0] | masks[1], masks[0] != masks[1], wrong)
    if count := np.count_nonzero(wrong):
        worst = np.argmax(wrong if gap is None else np.where(wrong, gap, -1))
        at = [int(i) for i in np.unravel_index(worst, cpu.shape)]
        values = f"{cpu.flat[worst]!s:.80} on the CPU and {gpu.flat[worst]!s:.80} on the GPU"
        if at:
            yield f"{path}: {count:,} of {cpu.size:,} values differ{limit}; {at} is {values}"
        else:
            yield f"{path}: value is {values}{limit}"


def _out_of_tolerance(
    cpu: np.ndarray, gpu: np.ndarray, rtol: float | None, atol: float | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """Which values differ, by how much, and the tolerance in words."""
    widths = [x.real.dtype.itemsize for x in (cpu, gpu) if x.dtype.kind in "fc"]
    if rtol is None:
        rtol = _RTOL.get(min(widths), 1e-7) if widths else 0.0
    wide = np.result_type(cpu, gpu, np.float64)
    with np.errstate(all="ignore"):
        ours, theirs = cpu.astype(wide), gpu.astype(wide)
        gap, size = np.abs(ours - theirs), np.abs(ours)
        if atol is None:
            # Rounding leaves errors of the usual values' scale also where they cancel to nothing.
            usual = size[np.isfinite(size) & (size > 0)]
            atol = rtol * float(np.median(usual)) if usual.size and widths else 0.0
        same = (cpu == gpu) | (np.isnan(ours) & np.isnan(theirs))
        if rtol or atol:
            same |= np.isfinite(gap) & (gap <= atol + rtol * size)
    limit = f" (rtol={rtol:.3g}, atol={atol:.3g})" if rtol or atol else ""
    return ~same, np.where(np.isnan(gap), np.inf, gap), limit
