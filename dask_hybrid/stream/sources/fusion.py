"""The array rewrites, for a source that Dask's own operations make. `SourcePipeline` calls this."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from tlz import identity

from dask_hybrid.core.graph.view import specimens
from dask_hybrid.optimizer.arrays.rewriting import LeftToDask, rewrite
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.stream.sources.source import Source


def fused(source: Source) -> Source:
    """`source`, with the same samples from faster tasks."""
    assert source.arrays is not None
    graph, keys, inputs, steps = source.arrays
    # What a user's function draws depends on the tasks around it.
    scanner = PurityScanner()
    if any(scanner.has_user_code(*specimens(name, graph.layers[name])) for name in inputs):
        return source
    try:
        tasks: Any = rewrite(graph, keys, separately=True).tasks
    except LeftToDask:
        return source
    layers = HighLevelGraph.from_collections("source", tasks)
    partitions = [Delayed(key, layers, layer="source") for key in keys]
    # The steps keep their numbers, which seed the later ones.
    ops = [replace(op, call=identity) if i < steps else op for i, op in enumerate(source.ops)]
    return replace(source, graph=replace(source.graph, partitions=partitions, tasks=tasks), ops=ops)
