"""Finds the cores, memory and GPUs that this process may use, for `pools` to divide."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass
from itertools import takewhile

from dask.system import cpu_count
from distributed.diagnostics import nvml
from distributed.system import memory_limit

VISIBLE = "CUDA_VISIBLE_DEVICES"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES spells them
    gpus_are_granted: bool = True  # if not, they are used only when asked for


def find_machine() -> Machine:
    """This machine, or the part of it that a batch system has given us."""
    cores, memory = cpu_count(), memory_limit()
    # Dask sees a job's limits only where the site enforces them with cgroups.
    granted = _number("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NCPUS", "PBS_NUM_PPN", "NSLOTS")
    cores = min(cores, granted or cores)
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * cores
    memory = min(memory, megabytes * 2**20 or memory)
    # SLURM sets the variable in every job that has GPUs.
    ours = VISIBLE in os.environ or "SLURM_JOB_ID" not in os.environ
    return Machine(cores, memory, find_gpus(), ours)


def find_gpus() -> tuple[str, ...]:
    """The visible GPUs, found without starting CUDA in this process."""
    if (listed := os.environ.get(VISIBLE)) is None:
        return installed_gpus()
    # CUDA stops at the first entry that names no device, such as "" or -1.
    names = (name.strip() for name in listed.split(","))
    return tuple(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, names))


def installed_gpus() -> tuple[str, ...]:
    """The GPUs that the driver lists. One that is split by MIG counts as its parts."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return tuple(map(str, range(nvml.device_get_count())))
    found: list[str] = []
    for index, text in re.findall(r"^GPU (\d+):(.*(?:\n[ \t]+.*)*)", listing, re.MULTILINE):
        found += re.findall(r"UUID: (MIG-[^)\s]+)", text) or [index]
    return tuple(found)


def _number(*variables: str) -> int:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)
