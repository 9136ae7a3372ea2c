"""Job scripts, made without starting a cluster."""

import subprocess

from distributed.core import Status

import dask_hybrid as dh
from dask_hybrid.cli.worker import worker

JOB = {"cores": 8, "memory": "16 GB"}


def unstarted(*args, **options):
    """An asynchronous cluster starts nothing until it is awaited."""
    cluster = dh.HybridCluster(*args, asynchronous=True, **options)
    cluster.status = Status.closed
    return cluster


def parsed(script):
    """What the worker command makes of the script's last line, after a real shell has."""
    arguments = script.splitlines()[-1].partition(" -m dask_hybrid worker ")[2]
    words = subprocess.check_output(["sh", "-c", rf"printf '%s\0' {arguments}"], text=True)
    return worker.make_context("worker", words.split("\0")[:-1]).params
