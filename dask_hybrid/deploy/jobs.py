"""The pools of a `HybridCluster` on a batch system: dask-jobqueue's jobs, and their scripts.

Each job runs ``dask-hybrid worker``, which divides its node between GPU and CPU workers. A GPU job
gets a request for GPUs in its system's own syntax, unless the user wrote one. Many directives
mention GPUs without asking for any, such as ``--mem-per-gpu``, ``gpu_type=a100`` and ``-q gpu``.
"""

from __future__ import annotations

import json
import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import zip_longest
from typing import Any, NamedTuple

import dask.config
from distributed.core import Status
from distributed.deploy.spec import ProcessInterface

from dask_hybrid.core import config
from dask_hybrid.core.config import whole_number
from dask_hybrid.deploy.command_line import dry_run
from dask_hybrid.deploy.machine import LOOPBACK, Machine
from dask_hybrid.deploy.options import CUDA_OPTIONS, PoolOptions, argument_names, parse_size
from dask_hybrid.deploy.retirement import parse_walltime

logger = logging.getLogger(__name__)

_LISTS = "job_extra_directives", "job_script_prologue", "worker_extra_args"
_SET_BY_US = {"scheduler", "name", "worker_command", "nanny"}
# dask-jobqueue still reads these former names, but only while the present one is empty.
_FORMER_NAMES = {
    "job_directives_skip": "header_skip",
    "job_extra_directives": "job_extra",
    "job_script_prologue": "env_extra",
    "worker_extra_args": "extra",
}
# sbatch refuses a job that has one of these beside the line that dask-jobqueue writes.
_SLURM_REPLACES = {
    "--mem-per-cpu": "--mem=",
    "--mem-per-gpu": "--mem=",
    "--cpus-per-gpu": "--cpus-per-task=",
}
# In worker_extra_args these are meant for each worker, as `dask worker` reads them.
_PER_WORKER_FLAGS = {"--nthreads": "--threads-per-worker", "--memory-limit": "--memory-per-worker"}

_SLURM_GRES = re.compile(r"(?:gres[/:])?(gpu|shard|mps)(?![\w-])(.*)")


class JobPool:
    """The jobs of one pool. Making it checks the options, and works out the jobs' script."""

    limit = default_maximum = math.inf

    def __init__(
        self, name: str, job_class: Any, options: PoolOptions, shared: dict[str, Any]
    ) -> None:
        self.name, self.job_class, self.source = name, job_class, options.source
        # The key of `SYSTEMS`, also for a site's subclass; empty for any other class.
        systems = {system.job_class: key for key, system in SYSTEMS.items()}
        bases = job_class.__mro__[:-1]
        self.system = next((systems[b.__name__] for b in bases if b.__name__ in systems), "")
        self.syntax = SYSTEMS.get(self.system, BatchSystem(job_class.__name__))

        if isinstance(options.given, int):
            options.remaining = {"jobs": options.given}
        is_gpu = name == "gpu"
        self.count = options.pop_number("jobs") or 0  # at the start
        gpus = options.pop_number("gpus", minimum=1) if is_gpu else 0
        processes = options.pop_number("processes", minimum=0 if is_gpu else 1)
        cache, handover = options.pop("cache_directory"), options.pop("handover")
        cuda_options = {key: options.pop(key) for key in sorted(CUDA_OPTIONS) if is_gpu}

        options.reject_unknown(argument_names(*bases) - _SET_BY_US)
        self.given: dict[str, Any] = shared | options.remaining  # the arguments of `job_class`
        _check_arguments(self)
        cores = whole_number(self.get("cores"), f"{self.source}.cores", 1)
        self.memory = parse_size(f"{self.source}.memory", self.get("memory"))  # of each job
        self.given |= {"cores": cores, "memory": self.memory}

        expected_gpus = 0
        if is_gpu:
            gpus, expected_gpus = _ask_for_gpus(self, gpus)
        elif processes is None:
            processes = self.get("processes")
        if self.system == "slurm":
            skipped = [line for flag, line in _SLURM_REPLACES.items() if self.option_values(flag)]
            self.given["job_directives_skip"] = [*(self.get("job_directives_skip") or ()), *skipped]
        spare_cores = 0 if processes == 0 else max(cores - expected_gpus, 0)
        self.slots = {"gpu": expected_gpus, "cpu": spare_cores}  # what one more job adds

        flags = {"--gpu": gpus, "--cpu": processes, **_time_limits(self, handover)}
        words = _words(flags, cuda_options, cache)
        node = Machine(cores, self.memory, gpus=tuple(map(str, range(expected_gpus))))
        self.given |= {
            "processes": 1,  # so that --nthreads and --memory-limit describe the whole job
            "worker_command": "dask_hybrid worker",
            "worker_extra_args": _worker_arguments(self, words, node),
        }
        self.script()  # so that dask-jobqueue's own errors show now too

    def get(self, name: str) -> Any:
        """An argument of the job. What is not given comes from dask-jobqueue's settings."""
        value = self.given.get(name)
        if value is None:
            section = self.given.get("config_name") or self.job_class.default_config_name()
            value = dask.config.get(f"jobqueue.{section}.{name}", None)
        if not value and name in _FORMER_NAMES:
            return self.get(_FORMER_NAMES[name]) or value
        return value

    @property
    def directives(self) -> Any:
        """A list, or for HTCondor a mapping."""
        return self.get("job_extra_directives") or ()

    def option_values(self, *flags: str) -> list[str]:
        """What the job's directives give those flags, in the order of its script."""
        prefix, resources = self.syntax.prefix, self.get("resource_spec")
        # The prologue follows the directives, so it can hold more of them.
        prologue = filter(None, self.get("job_script_prologue") or ())
        lines = [
            *([f"-l {resources}"] if resources else []),
            *self.directives,
            *(line.removeprefix(prefix) for line in prologue if line.startswith(prefix)),
        ]
        return [value for line in lines for value in _option_values(line, flags)]

    def spec(self, index: int) -> dict[str, Any]:
        """A job, as `SpecCluster` takes it."""
        return {"cls": BatchJob, "options": {"job_class": self.job_class, **self.given}}

    def script(self, address: str | None = None) -> str:
        address = address or "tcp://SCHEDULER:8786"  # while there is none yet
        return self.job_class(address, name=f"{self.name}-job-0", **self.given).job_script()

    def scheduler_options(self, place: Mapping[str, Any]) -> dict[str, Any]:
        """What the system's settings say of the scheduler. `place` overrides where it listens."""
        configured = self.get("scheduler_options") or {}
        options = {key.replace("-", "_"): value for key, value in configured.items()}
        if place:
            return {k: v for k, v in options.items() if k not in ("host", "interface")}
        if options.keys() & {"host", "interface"}:
            return options
        if self.system == "local":
            return {"host": LOOPBACK, **options}
        return {"interface": self.get("interface"), **options}


def job_pools(
    cpu: PoolOptions, gpu: PoolOptions, system: Any, shared: dict[str, Any]
) -> dict[str, JobPool]:
    """A pool for each job that is described; none if no batch system is named."""
    given = {"cpu": cpu, "gpu": gpu}
    own = {name: options.pop("system") for name, options in given.items()}
    if not (system := system or own["cpu"] or own["gpu"]):
        return {}
    if cpu.given is None and gpu.given is None:
        given = {"cpu": PoolOptions("cpu", {})}  # as jobqueue.yaml describes it
    pools = {
        name: JobPool(name, _job_class(own[name] or system), options, shared)
        for name, options in given.items()
        if options.given not in (None, 0)
    }
    if not pools:
        raise ValueError("Describe a job for at least one pool, with cpu= or gpu=.")
    return pools


def _job_class(system: Any) -> Any:
    try:
        from dask_jobqueue.core import Job
    except ImportError as error:
        raise ImportError("Batch systems need dask-jobqueue: pip install dask-jobqueue") from error
    if (name := str(system).strip().lower()) in SYSTEMS:
        return getattr(import_module(f"dask_jobqueue.{name}"), SYSTEMS[name].job_class)
    found = getattr(system, "job_cls", system)
    if isinstance(found, type) and issubclass(found, Job):
        return found
    raise ValueError(
        f"system is {system!r}; it must be {', '.join(SYSTEMS)} or a dask-jobqueue class."
    )


def _check_arguments(job: JobPool) -> None:
    """Raise for what dask-jobqueue would misread, or refuse without naming the pool."""
    security = job.given.get("security")
    keys = security.get_tls_config_for_role("worker").values() if security else ()
    if any("\n" in (key or "") for key in keys):
        raise ValueError(
            "Jobs cannot be handed keys that exist only in memory. Give security= a Security "
            "whose certificates are files that the nodes can read."
        )
    for key in _LISTS:
        if isinstance(text := job.get(key), str):  # it would be read letter by letter
            raise ValueError(f"{job.source}.{key} is {text!r}; it must be a list.")
    for key in ("cores", "memory"):
        if job.get(key) is None:
            raise ValueError(
                f"{job.source} must say what one job has, as in "
                f'{job.name}={{"cores": 16, "memory": "64 GB"}}; {key} is missing.'
            )


def _ask_for_gpus(job: JobPool, gpus: int | None) -> tuple[int | None, int]:
    """Add a request to `job`, unless the user wrote one.

    Returns the GPU workers to start, with None for as many as the job gets, and how many to expect.
    """
    if requests := list(job.syntax.find_requests(job)):
        if (asked := requests[-1]) is not None and asked < (gpus or 1):
            raise ValueError(
                f"{job.source} has gpus={gpus or 1}, but its own directives ask the batch system "
                f"for {asked}. Make them agree, or leave one of them out."
            )
        return gpus, gpus or asked or 1
    gpus = gpus or 1
    added = job.syntax.add_request(job, gpus)
    if added or job.system == "local":
        job.given |= added
        return gpus, gpus
    remedy = (
        "Add your site's request to resource_spec or job_extra_directives, such as "
        '"-l gpu=1" or "ngpus=1".'
    )
    if job.system == "pbs" or not (job.directives or job.get("resource_spec")):
        raise ValueError(f"{job.source} does not ask the batch system for GPUs. {remedy}")
    # At some sites a queue or a property brings them.
    logger.warning("%s does not seem to ask the batch system for GPUs. %s", job.source, remedy)
    return gpus, gpus


def _time_limits(job: JobPool, handover: Any) -> dict[str, str]:
    """The worker command's flags for the job's wall time."""
    seconds = parse_walltime(job.system, job.get("walltime"), f"{job.source}.walltime")
    limits = {"--walltime": f"{seconds}s"} if seconds else {}
    if handover is None:
        return limits
    with suppress(ValueError, KeyError, TypeError, IndexError):
        if 0 < (notice := config.seconds(handover)) < (seconds or math.inf):
            return limits | {"--handover": f"{notice:g}s"}
    raise ValueError(
        f'{job.source}.handover is {handover!r}; it must be a duration such as "5 minutes", '
        "shorter than the walltime."
    )


def _worker_arguments(job: JobPool, words: list[str], node: Machine) -> list[str]:
    """Our `words`, quoted, and then the user's, which are the shell's to read. All are checked."""
    extra = " ".join(map(str, job.get("worker_extra_args") or ()))
    for flag, ours in _PER_WORKER_FLAGS.items():
        extra = re.sub(rf"(?<!\S){flag}(?![\w-])", ours, extra)
    interface = ["--interface", job.get("interface")] if job.get("interface") else []
    try:
        if dry_run(f"{shlex.join([*words, *interface])} {extra}", node)["name"]:
            raise ValueError("Leave out --name: the cluster knows a job's workers by their names.")
    except ValueError as error:
        raise ValueError(
            f"{job.source}.worker_extra_args would stop `dask-hybrid worker`: {error}"
        ) from None
    if job.system != "local":
        # Variables reach the worker as text; it expands those in folders itself.
        words = [shlex.quote(word) for word in words]
    elif spaced := [word for word in words if len(word.split()) > 1]:
        # There is no shell, and the script is split at every space.
        raise ValueError(f"dask-jobqueue's local jobs cannot take a space, as in {spaced[0]!r}.")
    return [*words, extra] if extra else words


class BatchJob(ProcessInterface):
    """A dask-jobqueue job that keeps its status, on which `SpecCluster` relies when it closes."""

    def __init__(self, scheduler: str, *, job_class: Any, **options: Any) -> None:
        super().__init__()
        self.job = job_class(scheduler, **options)

    @property
    def job_id(self) -> str | None:
        return self.job.job_id

    async def start(self) -> None:
        try:
            await self.job.start()
        except Exception as error:
            self.status = Status.failed
            if isinstance(error, FileNotFoundError) and self.job.submit_command:
                raise RuntimeError(
                    f"Cannot submit a job, as {self.job.submit_command.split()[0]} was not found. "
                    "Run this on a login node, and check the system's name."
                ) from error
            raise
        await super().start()

    async def close(self) -> None:
        if self.job_id:
            with suppress(ProcessLookupError):  # a local job that has ended
                await self.job.close()
        await super().close()


def _words(flags: dict[str, Any], cuda_options: dict[str, Any], cache: Any) -> list[str]:
    """Those of the worker's command that come from the pool's options and from the settings."""
    settings = {k: v for k, v in config.changed().items() if not k.startswith("cluster.")}
    if cache is not None:
        settings["cache.directory"] = cache
    return [
        *(f"{flag}={value}" for flag, value in flags.items() if value is not None),
        *(f"--gpu-option={_pair(k, v)}" for k, v in cuda_options.items() if v is not None),
        *(f"--set=hybrid.{_pair(k, v)}" for k, v in settings.items()),
    ]


def _pair(name: str, value: Any) -> str:
    """``NAME=VALUE``, as the worker's command line reads it back."""
    if not isinstance(value, str | os.PathLike):
        return f"{name}={json.dumps(value, separators=(',', ':'))}"
    text = os.fspath(value)
    if not name.endswith("directory"):
        text = re.sub(r"^([\d.]+) (\w+)$", r"\1\2", text)  # "10 GB" needs no quotes
    elif dask.config.interpret_value(text) != text:  # a folder such as 2024
        text = repr(text)
    return f"{name}={text}"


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


def _slurm_counts(job: JobPool) -> Iterator[int | None]:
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


def _slurm_with_gpus(job: JobPool, gpus: int) -> dict[str, Any]:
    """A second ``--gres`` would replace the user's, so the GPUs join that one's list."""
    lines = list(job.directives)
    for index in reversed(range(len(lines))):
        if any(_option_values(lines[index], ["--gres"])):
            pattern = r"""(--gres[=\s]+["']?)(none\b)?"""
            lines[index] = re.sub(
                pattern, lambda m: f"{m[1]}gpu:{gpus}{'' if m[2] else ','}", lines[index]
            )
            return {"job_extra_directives": lines}
    return {"job_extra_directives": [*lines, f"--gres=gpu:{gpus}"]}


def _pbs_counts(job: JobPool) -> Iterator[int | None]:
    """PBS Professional has ``ngpus=2``. Torque and Moab have ``gpus=2``, or a generic resource."""
    for resources in job.option_values("-l", "-W"):
        if counts := re.findall(r"(?:^|[:,+])n?gpus=(\w+)", resources):
            yield _number(counts[0]) if len(counts) == 1 else None
        elif re.search(r"gres[=:](\S*[+%,])?gpus?\b", resources, re.IGNORECASE):
            yield None


def _pbs_with_gpus(job: JobPool, gpus: int) -> dict[str, Any]:
    """Adds them to the job's one chunk, wherever the user wrote that."""

    def extended(text: str) -> str:
        text = re.sub(r"""\b(select=[^\s,"']+)""", rf"\1:ngpus={gpus}", text)
        return re.sub(r"""\b(nodes=[^\s,"']+)""", rf"\1:gpus={gpus}", text)

    if any("+" in resources for resources in job.option_values("-l")):
        return {}  # several chunks, of which we cannot tell the one that runs the workers
    if (directives := list(map(extended, job.directives))) != list(job.directives):
        return {"job_extra_directives": directives}
    cores, megabytes = job.get("cores"), math.ceil(job.get("memory") / 2**20)
    spec = job.get("resource_spec") or f"select=1:ncpus={cores}:mem={megabytes}MB"
    # Without a chunk, the resources are those of the whole job.
    return {"resource_spec": extended(spec) if extended(spec) != spec else f"{spec},ngpus={gpus}"}


def _lsf_counts(job: JobPool) -> Iterator[int | None]:
    for requirement in job.option_values("-R"):
        if re.search(r"rusage\[[^\]]*\bngpus\w*=", requirement):
            yield None  # for each slot or each host, as the site has it
    for requirement in job.option_values("-gpu"):
        if match := re.search(r"(?:^|:)num=([^:]+)", requirement):
            yield _number(match[1].removesuffix("/host"))
        elif requirement == "-":  # the queue's default
            yield None


def _lsf_with_gpus(job: JobPool, gpus: int) -> dict[str, Any]:
    """A ``-gpu`` that gives only a mode or a model gets the number too."""
    given = list(job.directives)
    lines = [re.sub(r"""(?<!\S)(-gpu\s+["']?)""", rf"\1num={gpus}:", line) for line in given]
    return {"job_extra_directives": lines if lines != given else [*lines, f'-gpu "num={gpus}"']}


def _htcondor_counts(job: JobPool) -> Iterator[int | None]:
    for name, value in dict(job.directives).items():
        if re.fullmatch(r"(\+|my\.)?request_?gpus", name.strip(), re.IGNORECASE):
            yield _number(value)


def _htcondor_with_gpus(job: JobPool, gpus: int) -> dict[str, Any]:
    return {"job_extra_directives": {**dict(job.directives), "request_gpus": gpus}}


def _site_specific_counts(job: JobPool) -> Iterator[int | None]:
    """SGE and OAR leave the resource's name to the site, and may count it for each slot."""
    for resources in job.option_values("-l", "--resource"):
        if re.search(r"(gpu|cuda)\w*(=(\d+|true|all|best)\b|,|$)", resources, re.IGNORECASE):
            yield None


class BatchSystem(NamedTuple):
    job_class: str  # its name in dask-jobqueue
    prefix: str = "#"  # of a directive
    # The counts in the user's requests for GPUs, with None for one that depends on node or site.
    find_requests: Callable[[JobPool], Iterator[int | None]] = _site_specific_counts
    # The job's options with a request of ours; none if it cannot write one.
    add_request: Callable[[JobPool, int], dict[str, Any]] = lambda job, gpus: {}


SYSTEMS = {
    "slurm": BatchSystem("SLURMJob", "#SBATCH", _slurm_counts, _slurm_with_gpus),
    "pbs": BatchSystem("PBSJob", "#PBS", _pbs_counts, _pbs_with_gpus),
    "lsf": BatchSystem("LSFJob", "#BSUB", _lsf_counts, _lsf_with_gpus),
    "sge": BatchSystem("SGEJob", "#$"),
    "htcondor": BatchSystem("HTCondorJob", "#", _htcondor_counts, _htcondor_with_gpus),
    "oar": BatchSystem("OARJob", "#OAR"),
    "moab": BatchSystem("MoabJob", "#PBS", _pbs_counts),
    "local": BatchSystem("LocalJob"),  # dask-jobqueue's subprocesses, for trying things out
}
