"""``dask-hybrid demo``: K-means three ways, on made-up points or on the user's file."""

from __future__ import annotations

from pathlib import Path

import click

_PATH = click.Path(path_type=Path, readable=False)  # the demo has its own messages


class DemoError(click.ClickException):
    """A file, an option or a result that ends the demo. The text names the cause and the remedy."""


@click.command(context_settings={"show_default": True})
@click.argument("file", required=False, type=_PATH)
@click.option("-k", "--clusters", default=8, type=click.IntRange(1, 256), help="Centres to find.")
@click.option("-n", "--iterations", default=5, type=click.IntRange(1), help="Rounds of K-means.")
@click.option("-o", "--output", default="dask-hybrid-demo", type=_PATH, help="Folder for results.")
@click.option("--cpu", type=click.IntRange(1), help="CPU workers: the spare cores, or 6 emulated.")
@click.option("--gpu", type=click.IntRange(1), help="GPU workers: one a GPU, or 2 emulated.")
def demo(
    file: Path | None,
    clusters: int,
    iterations: int,
    output: Path,
    cpu: int | None,
    gpu: int | None,
) -> None:
    """Run K-means on the GPUs alone, on stock Dask, and with the plugin.

    FILE is your own data: a .npy file, a CSV of numbers, or a photograph, whose colours are
    clustered. Without a GPU the result is still real, and the devices' durations are emulated.
    """
    from dask_hybrid.cli import plain_errors
    from dask_hybrid.core import config

    with plain_errors():
        config.check()
    from dask_hybrid.cli.demo.run import run_demo  # slow to import, which --help need not wait for

    pools = {pool: count for pool, count in (("cpu", cpu), ("gpu", gpu)) if count}
    run_demo(file and file.expanduser(), output.expanduser(), clusters, iterations, pools)
