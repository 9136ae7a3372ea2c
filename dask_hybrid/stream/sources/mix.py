"""`dh.mix`, which names several sources for `dh.stream`. The package imports this at once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any


@dataclass(frozen=True, eq=False)
class Mixture:
    sources: tuple[Any, ...]
    weights: tuple[float, ...]


def mix(sources: list[Any] | tuple[Any, ...], weights: Iterable[float] | None = None) -> Mixture:
    """Draw the samples of a stream from several sources, in proportion to their weights.

    An epoch ends when one source runs out. With the stream's ``batches_per_epoch``, a source that
    runs out starts over instead.

    Parameters
    ----------
    sources : list
        Anything that `stream` takes. Their samples must be of one form, unless it has ``collate``.
    weights : list of numbers, optional
        One for each source; equal by default. A source of weight 0 is not read.

    Examples
    --------
    >>> loader = dh.stream(dh.mix([web, books], weights=[3, 1]), batch_size=64, shuffle=True)
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError("dh.mix takes a list of one or more sources, as in dh.mix([web, books]).")
    if any(isinstance(source, Mixture) for source in sources):
        raise TypeError(
            "dh.mix cannot take a mixture. List its sources, with their weights scaled."
        )
    given = [1] * len(sources) if weights is None else weights
    numbers = list(given) if isinstance(given, Iterable) else []
    if len(numbers) != len(sources) or not all(isinstance(each, Real) for each in numbers):
        raise ValueError(
            f"weights= must be {len(sources)} numbers, one for each source: {weights!r}."
        )
    if not any(numbers) or not all(0 <= each < math.inf for each in numbers):
        raise ValueError(f"weights= must be finite, not negative and not all 0: {weights!r}.")
    drawn = [n for n, weight in enumerate(numbers) if weight]
    return Mixture(tuple(sources[n] for n in drawn), tuple(float(numbers[n]) for n in drawn))


def empty_source(number: int, where: str) -> ValueError:
    return ValueError(
        f"Source {number} of the mixture, not counting those of weight 0, is empty{where}, so each "
        "epoch would end at its first turn. It needs a sample for each rank, or the weight 0."
    )
