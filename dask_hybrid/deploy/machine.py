"""What this process may use of its machine: cores, memory and GPUs, and a disk for the cache."""

from __future__ import annotations

import itertools
import logging
import os
import re
import stat
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import dask.config
from dask.system import cpu_count
from distributed.diagnostics import nvml
from distributed.system import memory_limit

from dask_hybrid.core import config
from dask_hybrid.core.storage.mounts import filesystem, is_network

VISIBLE = "CUDA_VISIBLE_DEVICES"
LOOPBACK = "127.0.0.1"

logger = logging.getLogger(__name__)

_JOB_IDS = "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "OAR_JOB_ID", "_CONDOR_SCRATCH_DIR"
_SCRATCH = "SLURM_TMPDIR", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR", "LOCAL_SCRATCH", "TMPDIR"
IN_MEMORY = "tmpfs", "ramfs"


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


def place_cache(local_directory: str | None = None) -> None:
    """Point ``hybrid.cache.directory`` at this node's scratch, unless it names a folder already.

    Outside a batch job, a default folder that is on a local disk stays in use.
    """
    if configured := config.get("cache.directory"):
        if not (missing := unset_variable(configured)):
            return
        # The job may have queued for hours, and a cache elsewhere is as correct.
        logger.warning(
            "hybrid.cache.directory uses $%s, which is not set on this node; "
            "the cache goes to the node's scratch folder.",
            missing,
        )
    elif not (local_directory or _is_job() or is_network(config.cache_directory())):
        return
    folder = _own_folder_in(best_scratch_folder(local_directory))
    dask.config.set({"hybrid.cache.directory": str(folder)})


def best_scratch_folder(first: str | None = None) -> Path:
    """The first of the usual scratch folders that is a local disk, or else is local at all."""
    named = [first, *map(os.environ.get, _SCRATCH), "/tmp", "/var/tmp"]
    paths = [Path(name).absolute() for name in named if name and not unset_variable(name)]
    return min(
        paths,
        key=lambda path: (not is_writable(path), is_network(path), filesystem(path) in IN_MEMORY),
    )


def expand_folder(folder: str) -> str | None:
    """`folder` with this node's variables filled in; None, with a warning, if it lacks one."""
    expanded = os.path.expanduser(os.path.expandvars(folder))
    if missing := unset_variable(expanded):
        logger.warning("Ignoring the folder %s, as $%s is not set on this node.", folder, missing)
        return None
    return expanded


def unset_variable(expanded: str | Path) -> str | None:
    match = re.search(r"\$\{?([A-Za-z_]\w*)", str(expanded))
    return match[1] if match else None


def is_writable(path: Path) -> bool:
    """Whether `path` is a folder that we can write to, or could be made one."""
    existing = nearest_existing(path)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def nearest_existing(path: Path) -> Path:
    return next(part for part in (path, *path.parents) if os.path.exists(part))


def _is_job() -> bool:
    return any(name in os.environ for name in _JOB_IDS)


def _own_folder_in(scratch: Path) -> Path:
    """A folder that only this user can change, under the same name for all of a node's workers."""
    # Anyone can take a name in /tmp first, and could then swap the cache for one of their own.
    for attempt in itertools.count():
        folder = scratch / (f"dask-hybrid-{os.getuid()}" + (f"-{attempt}" if attempt else ""))
        try:
            with suppress(FileExistsError):
                folder.mkdir(0o700, parents=True)
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                folder.chmod(0o700)
                break
        except OSError:
            break  # The cache will say that it cannot be used.
        logger.warning("Not using %s for the cache, as it is not a folder of this user's.", folder)
    return folder
