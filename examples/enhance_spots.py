"""Bring out the bright spots of a zarr image or volume. It is ordinary dask-image code.

    python examples/enhance_spots.py cells.zarr spots.zarr --radius 3

Needs dask-image and zarr, and CuPy on the GPU workers only.
"""

import argparse

import dask.array as da
from dask_image import ndfilters
from distributed import Client

import dask_hybrid as dh


def spots(image, radius):
    """The positive part of a difference of Gaussians, after removing hot pixels."""
    # In floating point, as a filter of integers stays on the host: CuPy rounds it differently.
    clean = ndfilters.median_filter(image.astype("float32"), size=3)
    sharp, background = (ndfilters.gaussian_filter(clean, sigma) for sigma in (radius / 3, radius))
    return da.maximum(sharp - background, 0)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a zarr array")
    parser.add_argument("target", help="the zarr array to create")
    parser.add_argument("--radius", type=float, default=3.0, help="of a spot, in pixels")
    parser.add_argument("--scheduler", help="its address; by default this machine is used")
    options = parser.parse_args(arguments)
    with Client(options.scheduler or dh.HybridCluster(plugin=False)) as client:
        client.register_plugin(dh.HybridScheduler(accelerate=True))
        image = da.from_zarr(options.source)
        spots(image, options.radius).rechunk(image.chunks).to_zarr(options.target)
        print(dh.status(client))


if __name__ == "__main__":
    main()
