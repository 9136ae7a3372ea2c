"""The graph optimizer: reorder, cache and fuse before a graph runs. See docs/optimizer.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from dask_hybrid.optimizer.explanation import Explanation

__all__ = ["explain", "optimize"]


def optimize(
    *args: Any,
    traverse: bool = True,
    reorder: bool | None = None,
    cache: bool | Literal["auto"] | None = None,
    fuse: bool | None = None,
) -> tuple[Any, ...]:
    """Return collections of the same kinds that run faster, on any Dask scheduler.

    Movable steps are put in their cheapest order, steps with ``cache=True`` are cached on disk,
    and tasks are fused with devices in mind, which includes the array rewrites of `install`.
    Steps declared with `step` may run on a small sample first; no other function of yours is run.
    Pass together what you will compute together.

    Parameters
    ----------
    *args : objects
        Delayed objects, bags, arrays, dataframes and xarray objects. Anything else, and any
        graph with nothing to gain, comes back as it is.
    traverse : bool
        Whether to look for collections inside lists, tuples and dicts.
    reorder, cache, fuse : bool, optional
        Switch one pass on or off. By default ``hybrid.optimizer.*`` decides. ``cache="auto"`` also
        stores the results of other steps, where that pays.

    Raises
    ------
    ValueError
        If the steps' ``after`` form a cycle, or the order as written breaks one.

    Examples
    --------
    >>> (fast,) = dh.optimize(images.map(decode).map(blur).map(crop))
    >>> fast.compute()
    """
    from dask_hybrid.optimizer.driver import Optimization

    collections, repack = _unpack(args, traverse)
    return repack(Optimization(collections, reorder=reorder, cache=cache, fuse=fuse).results)


def explain(
    *args: Any,
    traverse: bool = True,
    reorder: bool | None = None,
    cache: bool | Literal["auto"] | None = None,
    fuse: bool | None = None,
) -> Explanation:
    """What `optimize` would do with the same arguments, and why.

    A stream stands for the collection that it reads.

    Returns
    -------
    Explanation
        It prints as text, and shows as a picture in a notebook.

    Examples
    --------
    >>> print(dh.explain(images.map(decode).map(blur).map(crop)))
    """
    from dask_hybrid.core.graph.protocols import ReadsCollection, declares
    from dask_hybrid.optimizer.driver import Optimization
    from dask_hybrid.optimizer.explanation import build_explanation

    args = tuple(each.collection() if declares(each, ReadsCollection) else each for each in args)
    # Dask does not take an xarray DataTree for a collection.
    trees = (each for each in args if hasattr(type(each), "map_over_datasets"))
    collections, _ = _unpack((*args, *(n.to_dataset() for t in trees for n in t.subtree)), traverse)
    if not collections:
        given = ", ".join(type(each).__name__ for each in args) or "nothing"
        raise TypeError(
            f"dh.explain needs a Dask collection that is not yet computed; got {given}."
        )
    outcome = Optimization(collections, thorough=True, reorder=reorder, cache=cache, fuse=fuse)
    return build_explanation(outcome, collections)


def _unpack(
    args: tuple[Any, ...], traverse: bool
) -> tuple[Sequence[Any], Callable[[list[Any]], tuple[Any, ...]]]:
    from dask.base import unpack_collections
    from dask.delayed import Delayed

    # Dask's way costs more for each delayed object than screening it does.
    if all(isinstance(each, Delayed) for each in args):
        return args, tuple
    flat = traverse and len(args) == 1 and type(args[0]) in (list, tuple)
    if flat and all(isinstance(each, Delayed) for each in args[0]):
        return args[0], lambda results: (type(args[0])(results),)
    return unpack_collections(*args, traverse=traverse)
