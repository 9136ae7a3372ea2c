"""Puts the file cache on a node's own disk, for ``dask-hybrid worker`` and the worker preload."""

from __future__ import annotations

import itertools
import logging
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

import dask.config

from dask_hybrid.core import config
from dask_hybrid.core.storage.mounts import filesystem, is_network

logger = logging.getLogger(__name__)

_JOB_IDS = "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "OAR_JOB_ID", "_CONDOR_SCRATCH_DIR"
_SCRATCH = "SLURM_TMPDIR", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR", "LOCAL_SCRATCH", "TMPDIR"
IN_MEMORY = "tmpfs", "ramfs"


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
