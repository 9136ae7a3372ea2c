"""The arguments of `stream`, checked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from dask_hybrid.core import config
from dask_hybrid.core.config import whole_number


@dataclass(frozen=True)
class StreamOptions:
    """`stream` describes each. `rank` and `world_size` are None where they are the launcher's."""

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    pad: bool
    ordered: bool
    rank: int | None
    world_size: int | None
    batches_per_epoch: int | None
    num_workers: int | None
    dim: Hashable | None
    window: dict[Hashable, int] | None
    stride: dict[Hashable, int]
    collate: Callable[[list[Any]], Any] | None
    output: str
    device: Any
    on_error: str
    optimize: bool
    cache: bool | str
    memory_limit: int
    shuffle_buffer: int
    items_apart: bool = False  # see `collation.Items`; it depends on the sources too


def checked_options(**given: Any) -> StreamOptions:
    for name in ("shuffle", "drop_last", "pad", "ordered", "optimize"):
        if given[name] not in (True, False):
            raise TypeError(f"{name}= must be True or False, not {given[name]!r}.")
        given[name] = bool(given[name])
    for name, least in (("batch_size", 1), ("seed", 0)):
        given[name] = whole_number(given[name], name, least)
    for name, least in {
        "batches_per_epoch": 1,
        "rank": 0,
        "world_size": 1,
        "num_workers": 0,
    }.items():
        if given[name] is not None:
            given[name] = whole_number(given[name], name, least)
    if given["batches_per_epoch"] and not given["pad"]:
        raise ValueError(
            "pad=False repeats no sample, but batches_per_epoch= repeats them if they run out. "
            "Pass only one of the two."
        )
    if given["collate"] is not None and not callable(given["collate"]):
        raise TypeError(f"collate= takes a function of a list of samples: {given['collate']!r}.")
    given["on_error"] = _word(given["on_error"], "on_error", "raise", "skip")
    given["window"], given["stride"] = _windows(given["dim"], given["window"], given["stride"])
    given["output"], given["device"] = _output(given["output"], given["device"])
    cache = config.get("optimizer.cache", given["cache"], argument="cache")
    given["cache"] = given["optimize"] and cache
    limit = config.get("stream.memory-limit", given.pop("memory_limit"), argument="memory_limit")
    buffer = config.get("stream.shuffle-buffer")
    # By default, the next group is prepared in one half while the other is consumed.
    buffer = limit // 2 if buffer is None else min(buffer, limit)
    return StreamOptions(**given, memory_limit=limit, shuffle_buffer=buffer)


def _word(value: Any, name: str, one: str, other: str) -> str:
    if (word := str(value).strip().lower()) not in (one, other):
        raise ValueError(f'{name}= must be "{one}" or "{other}", not {value!r}.')
    return word


def _windows(dim: Any, window: Any, stride: Any) -> tuple[dict[Any, int] | None, dict[Any, int]]:
    if not isinstance(dim, Hashable):
        raise TypeError(f"dim= names one dimension, not {dim!r}. For several, pass window=.")
    if window is None:
        if stride is not None:
            raise ValueError("stride= needs window=.")
        return None, {}
    if dim is not None:
        raise ValueError(f"Pass dim= or window=, not both. A window may have {dim!r}: 1.")
    sizes, strides = _sizes(window, "window"), _sizes(stride, "stride") if stride else {}
    if extra := [name for name in strides if name not in sizes]:
        raise ValueError(f"stride= has {extra[0]!r}, which window= lacks.")
    return sizes, strides


def _sizes(value: Any, argument: str) -> dict[Any, int]:
    if not isinstance(value, Mapping) or not value:
        raise TypeError(f'{argument}= takes sizes by dimension, such as {{"time": 2}}: {value!r}.')
    return {name: whole_number(n, f"{argument}[{name!r}]", 1) for name, n in value.items()}


def _output(output: Any, device: Any) -> tuple[str, Any]:
    default = "numpy" if device is None else "torch"
    if _word(default if output is None else output, "output", "numpy", "torch") == "torch":
        from dask_hybrid.stream.collation import checked_device

        return "torch", checked_device(device)
    if device is not None:
        raise ValueError('device= needs output="torch", since NumPy\'s arrays stay on the host.')
    return "numpy", None
