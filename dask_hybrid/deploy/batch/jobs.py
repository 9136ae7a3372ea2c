"""Pools of dask-jobqueue jobs. Each job runs ``dask-hybrid worker``, which divides its node."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed.core import Status
from distributed.deploy.spec import ProcessInterface

from dask_hybrid.deploy.options import (
    CUDA_OPTIONS,
    PoolOptions,
    argument_names,
    parse_size,
    whole_number,
)
from dask_hybrid.deploy.walltime import parse_walltime

SYSTEMS = {
    "slurm": "SLURMJob",
    "pbs": "PBSJob",
    "lsf": "LSFJob",
    "sge": "SGEJob",
    "htcondor": "HTCondorJob",
    "oar": "OARJob",
    "moab": "MoabJob",
    "local": "LocalJob",  # dask-jobqueue's subprocesses, for trying things out
}
_GPU_REQUEST = re.compile(
    r"""gres\W+gpu|--gpus|['"]-(G|gpu)\b|gpu\w*=\d|request_?gpus""", re.IGNORECASE
)
_LISTS = "job_extra_directives", "job_script_prologue", "worker_extra_args"
_SET_BY_US = {"scheduler", "name", "worker_command", "nanny"}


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
        return getattr(import_module(f"dask_jobqueue.{name}"), SYSTEMS[name])
    found = getattr(system, "job_cls", system)
    if isinstance(found, type) and issubclass(found, Job):
        return found
    raise ValueError(
        f"system is {system!r}; it must be {', '.join(SYSTEMS)} or a dask-jobqueue class."
    )


class JobPool:
    """The jobs of one pool. What it is not told comes from ``jobqueue.<system>``."""

    limit = default_maximum = math.inf

    def __init__(
        self, name: str, job_class: Any, options: PoolOptions, shared: dict[str, Any]
    ) -> None:
        self.name = name
        self.job_class = job_class
        self.system = job_class.default_config_name()
        self._source = options.source
        if isinstance(options.given, int):
            options.remaining = {"jobs": options.given}
        self._section = options.pop("config_name") or self.system
        self._options = shared | {"config_name": self._section}
        self.count = options.pop_number("jobs") or 0
        cores, memory = (self._required(options, key) for key in ("cores", "memory"))
        self.cores = whole_number(f"{self._source}.cores", cores, 1)
        self.memory = parse_size(f"{self._source}.memory", memory)
        gpus = options.pop_number("gpus", minimum=1) if name == "gpu" else 0
        processes = (
            options.pop_number("processes")
            if name == "gpu"
            else options.pop_number("processes", minimum=1)
        )
        cache, handover = options.pop("cache_directory"), options.pop("handover")
        cuda = {k: options.pop(k) for k in sorted(CUDA_OPTIONS) if name == "gpu"}
        options.reject_unknown(
            argument_names(*(c for c in job_class.__mro__ if c is not object)) - _SET_BY_US
        )
        self._options |= options.remaining
        _check_security(self._options.get("security"))
        for key in _LISTS:
            if isinstance(text := self._setting(key), str):  # it would be read letter by letter
                raise ValueError(f"{self._source}.{key} is {text!r}; it must be a list.")

        if name == "gpu":
            gpus = self._ask_for_gpus(gpus)
        elif processes is None:
            processes = self._setting("processes")
        driven = 1 if gpus is None else gpus
        self.slots = {"gpu": driven, "cpu": 0 if processes == 0 else max(self.cores - driven, 0)}
        arguments = {"--gpu": gpus, "--cpu": processes, **self._time_limit(handover)}
        words = [f"{flag}={value}" for flag, value in arguments.items() if value is not None]
        words += [f"--gpu-option={k}={_literal(v)}" for k, v in cuda.items() if v is not None]
        words += [f"--set={k}={_literal(v)}" for k, v in _settings_for_nodes(cache).items()]
        self._options |= {
            "cores": self.cores,
            "memory": self.memory,
            "processes": 1,  # so that --nthreads and --memory-limit describe the whole job
            "worker_command": "dask_hybrid worker",
            "worker_extra_args": [*map(self._quote, words), *self._setting("worker_extra_args")],
        }
        self.script("tcp://SCHEDULER:8786")  # any mistake shows now, not on submitting

    def spec(self, index: int) -> dict[str, Any]:
        return {"cls": BatchJob, "options": {"job_class": self.job_class, **self._options}}

    def script(self, address: str) -> str:
        return self.job_class(address, name=f"{self.name}-job-0", **self._options).job_script()

    def scheduler_options(self, place: Mapping[str, Any]) -> dict[str, Any]:
        """What the system's settings say of the scheduler. `place` overrides where it listens."""
        configured = self._setting("scheduler_options") or {}
        options = {key.replace("-", "_"): value for key, value in configured.items()}
        if place:
            return {k: v for k, v in options.items() if k not in ("host", "interface")}
        if options.keys() & {"host", "interface"}:
            return options
        if self.system == "local":
            return {"host": "127.0.0.1", **options}
        return {"interface": self._setting("interface"), **options}

    def _setting(self, name: str) -> Any:
        return self._options.get(name, dask.config.get(f"jobqueue.{self._section}.{name}", None))

    def _required(self, options: PoolOptions, name: str) -> Any:
        if (value := options.pop(name) or self._setting(name)) is None:
            raise ValueError(
                f"{self._source} must say what one job has, as in "
                f'{self.name}={{"cores": 16, "memory": "64 GB"}}; {name} is missing.'
            )
        return value

    def _ask_for_gpus(self, gpus: int | None) -> int | None:
        """Add the system's request for GPUs, unless the user wrote one. None: as many as come."""
        directives, resources = map(self._setting, ("job_extra_directives", "resource_spec"))
        if _GPU_REQUEST.search(f"{directives} {resources}"):
            return gpus
        gpus = gpus or 1
        line = {"slurm": f"--gres=gpu:{gpus}", "lsf": f'-gpu "num={gpus}"'}.get(self.system)
        if line:
            self._options["job_extra_directives"] = [*(directives or ()), line]
        elif self.system == "htcondor":
            self._options["job_extra_directives"] = {**dict(directives or {}), "request_gpus": gpus}
        elif self.system == "pbs" and not resources:
            chunk = f"select=1:ncpus={self.cores}:mem={math.ceil(self.memory / 2**20)}MB"
            self._options["resource_spec"] = f"{chunk}:ngpus={gpus}"
        elif (self.system != "local" and not (directives or resources)) or self.system == "pbs":
            raise ValueError(
                f"{self._source} does not ask the batch system for GPUs. Add your site's request "
                'to resource_spec or job_extra_directives, such as "-l gpu=1" or "ngpus=1".'
            )
        return gpus

    def _time_limit(self, handover: Any) -> dict[str, str]:
        try:
            seconds = parse_walltime(self.system, self._setting("walltime"))
        except ValueError as error:
            raise ValueError(f"{self._source}.{error}") from None
        limits = {"--walltime": f"{seconds}s"} if seconds else {}
        if handover is None:
            return limits
        with suppress(ValueError, KeyError, TypeError, IndexError):
            if 0 < (notice := parse_timedelta(handover)) < (seconds or math.inf):
                return limits | {"--handover": f"{notice:g}s"}
        raise ValueError(
            f'{self._source}.handover is {handover!r}; it must be a duration such as "5 minutes", '
            "shorter than the walltime."
        )

    def _quote(self, word: str) -> str:
        """Variables reach the worker as text; it expands those in folders itself."""
        if self.system != "local":
            return shlex.quote(word)
        if len(word.split()) > 1:  # there is no shell, and the script is split at every space
            raise ValueError(f"dask-jobqueue's local jobs cannot take a space, as in {word!r}.")
        return word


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


def _settings_for_nodes(cache: Any) -> dict[str, Any]:
    """The ``hybrid.*`` settings that differ from the defaults, as they were written."""
    defaults = dict(_flatten(dask.config.merge(*dask.config.defaults).get("hybrid", {})))
    settings = dict(_flatten(dask.config.get("hybrid", {})))
    if cache is not None:
        settings["hybrid.cache.directory"] = cache
    return {
        key: value
        for key, value in settings.items()
        if value != defaults.get(key) and not key.startswith("hybrid.cluster.")
    }


def _flatten(tree: Mapping[str, Any], above: str = "hybrid") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{above}.{name.replace('_', '-')}"
        yield from _flatten(value, key) if isinstance(value, Mapping) else [(key, value)]


def _literal(value: Any) -> str:
    """`value` as the worker's command line reads it back."""
    if isinstance(value, str | os.PathLike):
        return re.sub(r"^([\d.]+) (\w+)$", r"\1\2", os.fspath(value))  # "10 GB" needs no quotes
    if hasattr(value, "total_seconds"):
        return str(value.total_seconds())
    return json.dumps(value, separators=(",", ":"))


def _check_security(security: Any) -> None:
    keys = security.get_tls_config_for_role("worker").values() if security else ()
    if any("\n" in (key or "") for key in keys):
        raise ValueError(
            "Jobs cannot be handed keys that exist only in memory. Give security= a Security "
            "whose certificates are files that the nodes can read."
        )
