"""How many partitions a stream puts in each task, as a cluster of two threads sees it."""

from collections import Counter

import dask.bag as db
import dask.config
import numpy as np
import pytest
from distributed import get_worker

import dask_hybrid as dh
from tests.clusters import cluster
from tests.optimizer.steps import called


@pytest.fixture
async def workers(reported_costs):
    with dask.config.set(scheduler=None):
        async with cluster(cpus=1, gpus=0, nthreads=2, plugin=False):
            yield


def stream_of(partitions, seconds, nbytes=lambda number: 0, **options):
    def prepare(number):
        called("prepare", seconds)
        return get_worker().get_current_task(), np.zeros(nbytes(number), "u1")

    bag = db.range(partitions, partitions).map(prepare)
    return dh.stream(bag, 1, collate=lambda samples: samples[0][0], **options)


async def task_sizes(loader):
    """The partitions in each task of an epoch."""
    return list(Counter([key async for key in loader]).values())


async def test_quick_partitions_share_a_task_once_measured_and_the_workers_end_together(workers):
    sizes = await task_sizes(stream_of(62, 1 / 128))
    # Thirteen take the 0.1 s that make a task worthwhile. None gets over a quarter of the rest.
    assert sizes == [1, 1, 13, 12, 9, 7, 5, 4, 3, 2, 2, 1, 1, 1]


async def test_an_epoch_begins_with_short_tasks_and_goes_on_with_longer_ones(workers):
    loader = stream_of(50, 0.125)
    for _ in range(2):
        assert (await task_sizes(loader))[:8] == [1, 1, 2, 3, 4, 6, 6, 6]


async def test_one_large_partition_at_once_keeps_the_tasks_within_their_part_of_memory(workers):
    # A task has a twelfth of the limit, which holds two of the large ones.
    loader = stream_of(20, 1 / 128, lambda number: 49_000 * (number == 19), memory_limit="1.2 MB")
    assert (await task_sizes(loader))[2] == 5
    assert (await task_sizes(loader))[0] == 2
