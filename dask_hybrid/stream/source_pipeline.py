"""One source of a stream, with what lasts from epoch to epoch. `Stream` has one for each."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask
import numpy as np
from dask.bag.core import Bag

from dask_hybrid.core import config
from dask_hybrid.optimizer.pipeline.ops import name_of_collection
from dask_hybrid.optimizer.pipeline.planner import Findings
from dask_hybrid.stream import Mixture, empty_source, planning, seeding
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order import VERSION, EpochOrder, Layout, Shuffle
from dask_hybrid.stream.planning import StreamPlan
from dask_hybrid.stream.prefetcher import Throttle
from dask_hybrid.stream.sources import collections
from dask_hybrid.stream.sources.aligned import aligned_source, is_xarray
from dask_hybrid.stream.sources.source import Pieces, Source, piece_size_for
from dask_hybrid.stream.stage import Costs


@dataclass(eq=False)
class SourcePipeline:
    """
    Attributes
    ----------
    written
        The source before any rewrite, by which a saved state knows it.
    options
        The stream's, with this source's seed and its part of the memory.
    sample_bytes
        What one sample took, if it had to be measured.
    """

    written: Source
    options: StreamOptions
    is_mixed: bool = False
    plan: StreamPlan | None = None
    sample_bytes: int | None = None
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def source(self) -> Source:
        fuses = self.options.optimize and config.get("optimizer.fuse")
        return planning.fused(self.written) if fuses else self.written

    @cached_property
    def throttle(self) -> Throttle:
        # The other sources of a mixture keep the workers busy, and each holds a piece too.
        return Throttle(self.options.memory_limit, 1 if self.is_mixed else 2)

    @cached_property
    def signature(self) -> dict[str, Any]:
        from dask_hybrid.stream.signature import signature  # slow, and only for states

        return signature(self.written)

    @cached_property
    def why_no_length(self) -> str | None:
        if not self.source.why_no_length and self.options.on_error == "skip":
            return 'on_error="skip" makes the number of samples unknown'
        return self.source.why_no_length

    @cached_property
    def length(self) -> int | None:
        return None if self.why_no_length else int(sum(self.source.sizes or ()))

    @property
    def layout(self) -> Layout:
        """That of an epoch that begins now. It must not depend on what the plan has timed."""
        shuffle: Shuffle = "groups"
        if not self.options.shuffle:
            shuffle = "none"
        elif self.source.elements is not None and not self.source.regroups:
            shuffle = "dealt" if planning.may_be_cached(self.source) else "elements"
        version = self.plan.version if self.plan else VERSION
        of_dataset = self.source.dataset is not None and version > 2
        piece_size = piece_size_for(self.options.batch_size, of_dataset=of_dataset)
        return Layout(version, shuffle, piece_size, self.options.shuffle_buffer)

    def pieces(self, layout: Layout, epoch: int) -> Pieces:
        return Pieces(self.source, layout, self.options.seed, epoch)

    def order(self, pieces: Pieces) -> EpochOrder:
        sizes = pieces.sizes
        exact = sizes is not None and self.length is not None
        return EpochOrder(
            len(pieces), sizes, exact, pieces.seed, pieces.epoch, self.options.shuffle
        )

    def import_what_workers_need(self) -> None:
        """Workers that are forked afterwards need not each import it again."""
        if self.options.cache and planning.may_be_cached(self.source):
            import dask_hybrid.optimizer.pipeline.caching  # noqa: F401

    def planned(self, bandwidth: Callable[[], float]) -> StreamPlan:
        if self.plan is None:
            pieces = self.pieces(self.layout, 0)
            calls = [op.call for op in self.source.ops if seeding.may_draw(op)]
            own_seed = f"{_own_seed(pieces, calls):x}"
            plan = planning.as_written(self.source)
            if self.options.optimize:
                with seeding.borrowed(seeding.generators_held_by(calls)):  # Profiling may draw.
                    plan = planning.first_plan(pieces, bandwidth(), self.options.cache)
            self.plan = replace(plan, own_seed=own_seed)
        return self.plan

    def up_to_date(self) -> SourcePipeline:
        """Itself, or another if it is of a Dataset that has another length now."""
        dataset = self.written.dataset
        if dataset is None or [len(dataset)] == self.written.sizes:
            return self
        return replace(self, written=open_source(dataset, self.options), sample_bytes=None)

    def begin_epoch(self) -> None:
        """The steps change their order only between epochs."""
        if (
            self.plan
            and self.plan.next_order is not None
            and self.plan.next_order != self.plan.order
        ):
            self.plan = replace(self.plan, order=self.plan.next_order, near=0)

    def learn_order(self, findings: Findings) -> None:
        if self.plan and self.plan.next_order is None:
            self.plan = planning.with_findings(self.plan, self.source.ops, findings)

    def review_places(self, costs: Costs, bandwidth: float) -> None:
        if self.plan and self.options.optimize:
            self.plan = planning.placed(self.plan, self.source, costs, bandwidth)


def pipelines_for(data: Any, options: StreamOptions) -> list[SourcePipeline]:
    is_mixed = isinstance(data, Mixture)
    sources = [open_source(each, options) for each in (data.sources if is_mixed else [data])]
    if options.output == "torch" and not options.collate:
        options = replace(options, items_apart=all(each.dataset is not None for each in sources))
    if not is_mixed:
        return [SourcePipeline(sources[0], options)]
    count = len(sources)
    # With one seed, the sources would get the same order and the same draws.
    seeds = np.random.SeedSequence(options.seed).generate_state(count, np.uint64).tolist()
    part = replace(
        options,
        memory_limit=options.memory_limit // count,
        shuffle_buffer=options.shuffle_buffer // count,
    )
    pipelines = [
        SourcePipeline(each, replace(part, seed=seed), is_mixed=True)
        for each, seed in zip(sources, seeds, strict=True)
    ]
    if empty := [n for n, each in enumerate(pipelines) if each.length == 0]:
        raise empty_source(empty[0], "")
    return pipelines


def _own_seed(pieces: Pieces, steps: list[Any]) -> int:
    source, functions = pieces.source, list(steps)
    if source.elements is None and len(pieces):
        functions += seeding.drawing_functions_in(list(pieces[0].tasks.values()))
    # Two Datasets that draw from the global generators differ at least where their lengths do.
    return seeding.own_seed_of(functions, source.sizes if source.dataset is not None else None)


def open_source(data: Any, options: StreamOptions) -> Source:
    is_nested = isinstance(data, tuple | Mapping)
    if is_nested or is_xarray(data) or _is_in_memory_array(data):
        return aligned_source(data, options.dim, options.window, options.stride)
    if options.dim is not None or options.window:
        raise TypeError(
            f"dim= and window= need named dimensions, which a {type(data).__name__} lacks. Wrap "
            "it in an xarray.DataArray."
        )
    if isinstance(data, Bag):
        return replace(collections.bag_source(data), name=name_of_collection(data))
    if collections.is_array(data) or collections.is_frame(data):
        collections.check_has_rows(data)
        is_array = collections.is_array(data)
        source = collections.array_source(data) if is_array else collections.frame_source(data)
        return replace(source, name=name_of_collection(data))
    if getattr(type(data), "__getitem__", None) in (list.__getitem__, range.__getitem__):
        if data and dask.is_dask_collection(data[0]):
            raise TypeError(
                "A list is a list of samples, and this one holds Dask collections. Pass a tuple "
                "to pair their rows, dh.mix(...) to draw from each, or dask.bag.from_delayed(...)."
            )
        return collections.list_source(data)
    if _is_map_style(data):
        return collections.dataset_source(data)
    raise TypeError(
        "dh.stream takes a Dask bag, array or dataframe, an xarray object, a tuple or a dict of "
        f"those, a list, or a Dataset with __len__ and __getitem__; not a {type(data).__name__}. "
        "Make a bag of it, with dask.bag.from_sequence, from_delayed or read_text."
    )


def _is_in_memory_array(data: Any) -> bool:
    """Or a table, a tensor, or an array in a file, such as zarr's."""
    kind = type(data)  # A Dataset's `__getattr__` may forward to the array that it holds.
    is_array = (hasattr(kind, "__array__") or hasattr(kind, "nnz")) and hasattr(data, "shape")
    return is_array and not dask.is_dask_collection(data)


def _is_map_style(data: Any) -> bool:
    if isinstance(data, str | bytes) or dask.is_dask_collection(data):
        return False
    is_iterable_style = any(base.__name__ == "IterableDataset" for base in type(data).__mro__)
    has_lookup = hasattr(data, "__getitem__") or hasattr(data, "__getitems__")
    return hasattr(data, "__len__") and has_lookup and not is_iterable_style
