"""K-means on a Dask array, with every iteration shared between the CPUs and the GPUs.

Without a GPU, try it with DASK_HYBRID__EMULATE_GPU=true.
"""

import dask.array as da
import numpy as np

import dask_hybrid as dh


@dh.hybrid  # NumPy arrays on a CPU worker, CuPy arrays on a GPU worker
def assign(points, centres):
    nearest = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
    members = nearest[:, None] == np.arange(len(centres), like=points)
    with_count = np.concatenate([points, np.ones_like(points[:, :1])], axis=1)
    return (members.T.astype(points.dtype) @ with_count)[None]


if __name__ == "__main__":
    with dh.HybridCluster() as cluster, cluster.get_client() as client:
        points = da.random.default_rng(0).normal(size=(400_000, 4), chunks=(20_000, 4)).persist()
        centres = points[:8].compute()
        for _ in range(5):
            parts = points.map_blocks(assign, centres, new_axis=2, chunks=(1, 8, 5), dtype=float)
            totals = parts.sum(axis=0).compute()
            centres = totals[:, :-1] / totals[:, -1:]
        print(centres, dh.status(client), sep="\n\n")
