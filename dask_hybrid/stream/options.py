"""The arguments of `stream`, checked."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dask_hybrid import config
from dask_hybrid.stream.ranks import launched_as


@dataclass(frozen=True)
class StreamOptions:
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    ordered: bool
    rank: int
    world_size: int
    batches_per_epoch: int | None
    collate: Callable[[list[Any]], Any] | None
    on_error: str
    optimize: bool
    memory_limit: int

    @property
    def settings(self) -> dict[str, Any]:
        """Those that decide which samples a batch holds."""
        free = ("collate", "on_error", "optimize", "memory_limit")
        return {name: value for name, value in vars(self).items() if name not in free}


def checked_options(**given: Any) -> StreamOptions:
    for name in ("shuffle", "drop_last", "ordered", "optimize"):
        if given[name] not in (True, False):
            raise TypeError(f"{name}= must be True or False, not {given[name]!r}.")
        given[name] = bool(given[name])
    for name, least in (("batch_size", 1), ("seed", 0)):
        given[name] = whole(given[name], name, least)
    for name, least in (("batches_per_epoch", 1), ("rank", 0), ("world_size", 1)):
        if given[name] is not None:
            given[name] = whole(given[name], name, least)
    if given["collate"] is not None and not callable(given["collate"]):
        raise TypeError(f"collate= takes a function of a list of samples: {given['collate']!r}.")
    if (on_error := str(given["on_error"]).strip().lower()) not in ("raise", "skip"):
        raise ValueError(f'on_error= must be "raise" or "skip", not {given["on_error"]!r}.')
    given["on_error"] = on_error
    given["rank"], given["world_size"] = _shard(given["rank"], given["world_size"])
    given["memory_limit"] = config.get(
        "stream.memory-limit", given["memory_limit"], argument="memory_limit"
    )
    return StreamOptions(**given)


def whole(value: Any, name: str, least: int) -> int:
    problem = f"{name} must be a whole number from {least}, not {value!r}."
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(problem)
    if value < least:
        raise ValueError(problem)
    return operator.index(value)


def _shard(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        if (launched := launched_as()) is None and (rank or world_size):
            raise ValueError(
                "Give both rank= and world_size=: neither torch.distributed nor a launcher's "
                "environment supplies the other."
            )
        default_rank, default_size = launched or (0, 1)
        rank, world_size = default_rank if rank is None else rank, world_size or default_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}, but must be from 0 and below world_size, {world_size}.")
    return rank, world_size
