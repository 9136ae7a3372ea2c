"""A user's ``workers=``, ``resources=`` and ``allow_other_workers=``, kept during a hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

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


def current(ts: TaskState) -> tuple[Any, ...]:
    """A task's restrictions as objects, whose identity shows whether anybody has set them since."""
    return ts.worker_restrictions, ts.host_restrictions, ts.resource_restrictions


def with_changes(
    ts: TaskState, written: tuple[Any, ...], saved: Restriction | None
) -> Restriction | None:
    """`saved`, with whatever somebody has set on `ts` since the gate wrote its own."""
    workers, hosts, resources = current(ts)
    new = saved or Restriction(frozenset(), frozenset(), (), False)
    if workers is not written[0] or hosts is not written[1]:
        own = () if workers is written[0] else workers
        new = new._replace(workers=frozenset(own or ()), hosts=frozenset(hosts or ()))
    if resources is not written[2]:
        new = new._replace(resources=tuple((resources or {}).items()))
    new = new._replace(loose=new.loose or bool(ts.loose_restrictions))
    return new if new.workers or new.hosts or new.resources else None


def restore(ts: TaskState, saved: Restriction | None) -> None:
    ts.worker_restrictions = set(saved.workers) or None if saved else None
    ts.host_restrictions = set(saved.hosts) or None if saved else None
    ts.resource_restrictions = dict(saved.resources) or None if saved else None
    ts.loose_restrictions = bool(saved and saved.loose)
