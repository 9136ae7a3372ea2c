"""Blur a zarr image or volume into a new one, with SciPy on the CPUs and cupyx on the GPUs.

    python examples/filter_zarr.py cells.zarr blurred.zarr --sigma 2

Needs zarr and SciPy, and CuPy on the GPU workers only.
"""

import argparse

import dask.array as da
import numpy as np
from distributed import Client
from scipy import ndimage

import dask_hybrid as dh

blur = dh.hybrid(ndimage.gaussian_filter)  # on a GPU, its twin in cupyx.scipy


def filter_zarr(source, target, sigma):
    # In floating point, as SciPy and cupyx round integer images differently.
    image = da.from_zarr(source).astype("float32")
    radius = int(4 * sigma + 0.5)  # as far as the filter reaches
    depth = tuple(min(radius, length) for length in image.shape)
    blurred = image.map_overlap(
        blur, depth=depth, boundary="none", sigma=sigma, meta=np.empty(0, "float32")
    )
    blurred.rechunk(image.chunks).to_zarr(target)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a zarr array")
    parser.add_argument("target", help="the zarr array to create")
    parser.add_argument("--sigma", type=float, default=2.0, help="in pixels")
    parser.add_argument("--scheduler", help="its address; by default this machine is used")
    options = parser.parse_args(arguments)
    with Client(options.scheduler or dh.HybridCluster(plugin=False)) as client:
        client.register_plugin(dh.HybridScheduler())
        filter_zarr(options.source, options.target, options.sigma)
        print(dh.status(client))


if __name__ == "__main__":
    main()
