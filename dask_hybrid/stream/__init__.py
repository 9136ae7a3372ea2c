"""Feeding a training loop. docs/stream.md and docs/training.md are the manual.

`sources` cuts the data into pieces, and `order` says which a rank takes and when. `planning` groups
the steps by where they run, and each group is a `stage`. The `prefetcher` has a `local` pool or a
`cluster` run them on the pieces. In a thread, a `reader` puts the results in order and the
`producer` makes batches of them. `core` has the object that the user holds.

The package imports this module at once, so it must import little.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from dask_hybrid.stream.core import Stream

__all__ = ["mix", "stream"]


def stream(
    collection: Any,
    batch_size: int = 32,
    *,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    pad: bool = True,
    ordered: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
    batches_per_epoch: int | None = None,
    num_workers: int | None = None,
    dim: Hashable | None = None,
    window: Mapping[Any, int] | None = None,
    stride: Mapping[Any, int] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    output: Literal["numpy", "torch"] | None = None,
    device: Any = None,
    on_error: Literal["raise", "skip"] = "raise",
    optimize: bool = True,
    cache: bool | Literal["auto"] | None = None,
    memory_limit: int | str | None = None,
) -> Stream:
    """Iterate over a collection in batches that are prepared ahead. Each pass is the next epoch.

    The work runs on the current client or, with none, on a pool on this machine.

    Parameters
    ----------
    collection
        A Dask bag, array, dataframe or series, whose elements or rows are the samples. Also a
        tuple or a dict of aligned ones, an xarray object, a list, a map-style ``Dataset``, or
        what `mix` returns.
    batch_size : int
        Samples in a batch, on each rank.
    shuffle : bool
        Give each epoch another order, across and within partitions.
    seed : int
        Decides the order and what `rng` draws. It must be the same on all ranks.
    drop_last : bool
        Leave out the samples that do not fill a batch on every rank. Otherwise the last batch may
        be short.
    pad : bool
        Repeat a sample on each rank that would otherwise have a batch less than the others. False
        repeats none.
    ordered : bool
        False builds batches from whatever has arrived.
    rank, world_size : int, optional
        By default those of ``torch.distributed``, or else of the launcher's environment, as they
        are when a pass begins.
    batches_per_epoch : int, optional
        End each epoch after exactly this many, starting over if the samples run out. Several
        ranks need it where the number of samples is unknown.
    num_workers : int, optional
        Work on this machine, with so many processes or threads. With 0, work in the calling
        thread. By default the current client works, or else this rank's part of the cores.
    dim : str, optional
        The dimension of an xarray object along which its samples lie.
    window, stride : dict, optional
        Make each sample a window on an xarray object, with these sizes by dimension. The other
        dimensions stay whole. Windows start `stride` apart, by default so that they touch.
    collate : callable, optional
        Makes a batch from a list of samples. By default they are stacked into NumPy arrays,
        inside tuples and dicts if they are such.
    output : "numpy" or "torch", optional
        What a batch is made of. By default NumPy's arrays, or tensors if there is a `device`.
    device : str, int or torch.device, optional
        Put the tensors there ahead of time.
    on_error : "raise" or "skip"
        What to do about a sample that a step fails on. Skipped ones are counted and logged.
    optimize : bool
        False runs the steps as written, all on the workers, and caches nothing.
    cache : bool or "auto", optional
        True stores the results of steps that have ``cache=True``, and "auto" also others where that
        pays. By default ``hybrid.optimizer.cache``.
    memory_limit : int or str, optional
        For what is prepared ahead. By default ``hybrid.stream.memory-limit``.

    Returns
    -------
    Stream
        An iterable with ``state_dict``, ``load_state_dict``, ``set_epoch``, ``stats`` and
        ``close``, and a ``len`` where that is known.

    Examples
    --------
    >>> loader = dh.stream(paths.map(decode).map(crop), batch_size=64, shuffle=True)
    >>> for epoch in range(10):
    ...     for batch in loader:
    ...         train(batch)
    """
    arguments = dict(locals())
    from dask_hybrid.stream.core import Stream
    from dask_hybrid.stream.options import checked_options

    return Stream(arguments.pop("collection"), checked_options(**arguments))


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
