"""Feeding a training loop from a Dask collection. See docs/stream.md.

`dataset` cuts the collection into pieces, and `shares` says which a rank takes and in what order.
`offload` groups the steps into `legs`, which `local_pool` or `cluster_pool` runs on each share.
`supply` keeps shares coming, `mixer` makes batches of them, and `feeder` is their thread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from dask_hybrid.stream.core import Stream

__all__ = ["stream"]


def stream(
    collection: Any,
    batch_size: int = 32,
    *,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    ordered: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
    batches_per_epoch: int | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    optimize: bool = True,
    memory_limit: int | str | None = None,
) -> Stream:
    """Iterate over a collection in batches that are prepared ahead. Each pass is the next epoch.

    The work runs on the current client or, with none, on a pool on this machine.

    Parameters
    ----------
    collection : bag, array, dataframe or series
        Its elements or rows are the samples.
    batch_size : int
        Samples in a batch, on each rank.
    shuffle : bool
        Give each epoch another order, across and within partitions.
    seed : int
        Decides the order and what `rng` draws. It must be the same on all ranks.
    drop_last : bool
        Leave out the samples that do not fill a batch on every rank. Otherwise the last batch may
        be short, and up to ``world_size - 1`` samples are repeated to make the ranks equal.
    ordered : bool
        False builds batches from whatever has arrived.
    rank, world_size : int, optional
        By default those of ``torch.distributed``, or else of the launcher's environment.
    batches_per_epoch : int, optional
        End each epoch after exactly this many, starting over if the samples run out. Several
        ranks need it where the number of samples is unknown.
    collate : callable, optional
        Makes a batch from a list of samples. By default they are stacked into NumPy arrays,
        inside tuples and dicts if they are such.
    on_error : "raise" or "skip"
        What to do about a sample that a step fails on. Skipped ones are counted and logged.
    optimize : bool
        False runs the steps as written, all on the workers, and caches nothing.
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
    # Workers import this package for its `legs`, and need little of the rest.
    from dask_hybrid.stream.executors.clients import warm_workers
    from dask_hybrid.stream.options import checked_options

    options = checked_options(
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        drop_last=drop_last,
        ordered=ordered,
        rank=rank,
        world_size=world_size,
        batches_per_epoch=batches_per_epoch,
        collate=collate,
        on_error=on_error,
        optimize=optimize,
        memory_limit=memory_limit,
    )
    warm_workers()
    from dask_hybrid.stream.core import Stream

    return Stream(collection, options)
