"""Which kind of filesystem a path lies on. The caches, `doctor` and batch jobs ask."""

from __future__ import annotations

import os
import re

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb.*|lustre|gpfs|beegfs|ceph|glusterfs|afs|9p|panfs|wekafs|pvfs2"
    r"|fuse\.(sshfs|s3fs|gcsfuse|glusterfs|ceph.*|rclone|juicefs|blobfuse2?|daos)"
)


def mounts() -> list[tuple[str, str]]:
    """Each mount point and its type; nothing where the system does not tell."""
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as table:
            rows = [line.split() for line in table]
    except OSError:
        return []
    return [(row[1].replace("\\040", " "), row[2]) for row in rows]


def filesystem(path: str | os.PathLike[str]) -> str:
    """The type of the filesystem that has or would have `path`; "" if it is unknown."""
    real = os.path.realpath(path)
    above = [m for m in mounts() if f"{real}/".startswith(f"{m[0].rstrip('/')}/")]
    # Of two mounts on one point, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount[0]), default=("", ""))[1]


def is_network(path: str | os.PathLike[str]) -> bool:
    return bool(_NETWORK.fullmatch(filesystem(path)))
