"""A user's ``workers=``, ``resources=`` and ``allow_other_workers=``, kept during a hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from dask_hybrid.devices.current import is_gpu_resource

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState, WorkerState


class Restriction(NamedTuple):
    workers: frozenset[str]
    hosts: frozenset[str]
    resources: tuple[tuple[str, float], ...]
    loose: bool

    @classmethod
    def of(cls, ts: TaskState) -> Restriction | None:
        if not (ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions):
            return None
        return cls(
            frozenset(ts.worker_restrictions or ()),
            frozenset(ts.host_restrictions or ()),
            tuple((ts.resource_restrictions or {}).items()),
            bool(ts.loose_restrictions),
        )

    @property
    def pins(self) -> bool:
        """Whether the user has already chosen the pool or the very worker."""
        if any(is_gpu_resource(name) or name.lower() == "cpu" for name, _ in self.resources):
            return True
        return len(self.workers) == 1 and not self.hosts and not self.loose

    def is_supplied_by(self, worker: WorkerState) -> bool:
        return all(worker.resources.get(name, -1) >= amount for name, amount in self.resources)

    def addresses(self, scheduler: Scheduler) -> frozenset[str]:
        """The running workers that it allows, by Dask's rules."""
        hosts = {scheduler.coerce_hostname(host) for host in self.hosts}
        strict = frozenset(
            worker.address
            for worker in scheduler.running
            if self.is_supplied_by(worker)
            and (
                not (self.workers or hosts)
                or worker.address in self.workers
                or worker.host in hosts
            )
        )
        return strict if strict or not self.loose else frozenset(scheduler.workers)


def restore(ts: TaskState, saved: Restriction | None) -> None:
    ts.worker_restrictions = set(saved.workers) or None if saved else None
    ts.host_restrictions = set(saved.hosts) or None if saved else None
    ts.resource_restrictions = dict(saved.resources) or None if saved else None
    ts.loose_restrictions = bool(saved and saved.loose)
