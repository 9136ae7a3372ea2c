"""Finds a job's request for GPUs in each batch system's own syntax, and adds one if it has none.

`jobs.JobPool` calls `find_request`, and then `add_request`. Many directives mention GPUs without
asking for any, such as ``--mem-per-gpu``, ``gpu_type=a100`` and ``-q gpu``.
"""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

_PREFIXES = {
    "slurm": "#SBATCH",
    "pbs": "#PBS",
    "moab": "#PBS",
    "lsf": "#BSUB",
    "sge": "#$",
    "oar": "#OAR",
}
_SLURM_GRES = re.compile(r"(?:gres[/:])?(gpu|shard|mps)(?![\w-])(.*)")


class JobDescription(NamedTuple):
    """The options of a dask-jobqueue job that can ask for GPUs."""

    system: str
    cores: int
    memory: int
    resource_spec: str | None
    directives: Any  # job_extra_directives: a list, or for HTCondor a mapping
    prologue: Sequence[str]

    def option_values(self, *flags: str) -> list[str]:
        """What the job's directives give those flags, in the order of its script."""
        prefix = _PREFIXES.get(self.system, "#")
        lines = [
            *([f"-l {self.resource_spec}"] if self.resource_spec else []),
            *self.directives,
            # The prologue follows the directives, so it can hold more of them.
            *(line.removeprefix(prefix) for line in self.prologue if line.startswith(prefix)),
        ]
        return [value for line in lines for value in _option_values(line, flags)]


class GpuRequest(NamedTuple):
    gpus: int | None  # None where it depends on the node, or on the site's configuration


def find_request(job: JobDescription) -> GpuRequest | None:
    """The request that the user wrote, if any."""
    find = {
        "slurm": _slurm_counts,
        "pbs": _pbs_counts,
        "moab": _pbs_counts,
        "lsf": _lsf_counts,
        "htcondor": _htcondor_counts,
    }.get(job.system, _site_specific_counts)
    counts = list(find(job))
    return GpuRequest(counts[-1]) if counts else None


def add_request(job: JobDescription, gpus: int) -> dict[str, Any] | None:
    """The job options with which it asks for `gpus`. None if we cannot write that request."""
    if job.system == "slurm":
        return {"job_extra_directives": _slurm_with_gpus(job.directives, gpus)}
    if job.system == "pbs":
        return _pbs_with_gpus(job, gpus)
    if job.system == "lsf":
        return {"job_extra_directives": _lsf_with_gpus(job.directives, gpus)}
    if job.system == "htcondor":
        return {"job_extra_directives": {**dict(job.directives), "request_gpus": gpus}}
    return {} if job.system == "local" else None


def _option_values(line: str, flags: Sequence[str]) -> Iterator[str]:
    """The values in ``--flag=value``, ``--flag value``, ``-f value`` and ``-fvalue``."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError:  # an apostrophe in a comment or a name
        words = line.split()
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        for flag in flags:
            if word == flag:
                yield following
            elif word.startswith(f"{flag}=") or (len(flag) == 2 and word.startswith(flag)):
                yield word.removeprefix(flag).removeprefix("=")


def _number(text: Any) -> int | None:
    return int(text) if str(text).strip().isdecimal() else None


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _slurm_counts(job: JobDescription) -> Iterator[int | None]:
    # Of several --gres, sbatch reads only the last.
    for listing in (*job.option_values("--gres")[-1:], *job.option_values("--tres-per-task")):
        counts = []
        for match in filter(None, map(_SLURM_GRES.fullmatch, listing.split(","))):
            name, rest = match.groups()
            count = _number(re.split("[:=]", rest)[-1])  # "gpu" and "gpu:a100" mean one
            counts.append(None if name != "gpu" else 1 if count is None else count)
        if counts:
            yield _total(counts)
    # A job is one task on one node, so these all mean the same.
    for listing in job.option_values("--gpus", "-G", "--gpus-per-node", "--gpus-per-task"):
        yield _total([_number(entry.rpartition(":")[2]) for entry in listing.split(",")])
    if job.option_values("--gpus-per-socket"):
        yield None


def _slurm_with_gpus(directives: Sequence[str], gpus: int) -> list[str]:
    """A second ``--gres`` would replace the user's, so the GPUs join that one's list."""
    lines = list(directives)
    for index in reversed(range(len(lines))):
        if any(_option_values(lines[index], ["--gres"])):
            pattern = r"""(--gres[=\s]+["']?)(none\b)?"""
            lines[index] = re.sub(
                pattern, lambda m: f"{m[1]}gpu:{gpus}{'' if m[2] else ','}", lines[index]
            )
            return lines
    return [*lines, f"--gres=gpu:{gpus}"]


def _pbs_counts(job: JobDescription) -> Iterator[int | None]:
    """PBS Professional has ``ngpus=2``. Torque and Moab have ``gpus=2``, or a generic resource."""
    for resources in job.option_values("-l", "-W"):
        if counts := re.findall(r"(?:^|[:,+])n?gpus=(\w+)", resources):
            yield _number(counts[0]) if len(counts) == 1 else None
        elif re.search(r"gres[=:](\S*[+%,])?gpus?\b", resources, re.IGNORECASE):
            yield None


def _pbs_with_gpus(job: JobDescription, gpus: int) -> dict[str, Any] | None:
    """Adds them to the job's one chunk, wherever the user wrote that."""

    def extended(text: str) -> str:
        text = re.sub(r"""\b(select=[^\s,"']+)""", rf"\1:ngpus={gpus}", text)
        return re.sub(r"""\b(nodes=[^\s,"']+)""", rf"\1:gpus={gpus}", text)

    if any("+" in resources for resources in job.option_values("-l")):
        return None  # several chunks, of which we cannot tell the one that runs the workers
    if (directives := list(map(extended, job.directives))) != list(job.directives):
        return {"job_extra_directives": directives}
    megabytes = math.ceil(job.memory / 2**20)
    spec = job.resource_spec or f"select=1:ncpus={job.cores}:mem={megabytes}MB"
    # Without a chunk, the resources are those of the whole job.
    return {"resource_spec": extended(spec) if extended(spec) != spec else f"{spec},ngpus={gpus}"}


def _lsf_counts(job: JobDescription) -> Iterator[int | None]:
    for requirement in job.option_values("-R"):
        if re.search(r"rusage\[[^\]]*\bngpus\w*=", requirement):
            yield None  # for each slot or each host, as the site has it
    for requirement in job.option_values("-gpu"):
        if match := re.search(r"(?:^|:)num=([^:]+)", requirement):
            yield _number(match[1].removesuffix("/host"))
        elif requirement == "-":  # the queue's default
            yield None


def _lsf_with_gpus(directives: Sequence[str], gpus: int) -> list[str]:
    """A ``-gpu`` that gives only a mode or a model gets the number too."""
    lines = [re.sub(r"""(?<!\S)(-gpu\s+["']?)""", rf"\1num={gpus}:", line) for line in directives]
    return lines if lines != list(directives) else [*lines, f'-gpu "num={gpus}"']


def _htcondor_counts(job: JobDescription) -> Iterator[int | None]:
    directives: Mapping[str, Any] = dict(job.directives)
    for name, value in directives.items():
        if re.fullmatch(r"(\+|my\.)?request_?gpus", name.strip(), re.IGNORECASE):
            yield _number(value)


def _site_specific_counts(job: JobDescription) -> Iterator[int | None]:
    """SGE and OAR leave the resource's name to the site, and may count it for each slot."""
    for resources in job.option_values("-l", "--resource"):
        if re.search(r"(gpu|cuda)\w*(=(\d+|true|all|best)\b|,|$)", resources, re.IGNORECASE):
            yield None
