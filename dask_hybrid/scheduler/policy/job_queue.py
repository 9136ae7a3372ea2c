"""The order of jobs: shortest first with ageing (TQDP), or by arrival."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from dask_hybrid.scheduler.policy.tasks import Job, SizeBucket

SAME_JOB = 0.1  # a client's submissions at most this many seconds apart are one job


class JobQueue:
    """Each arrival multiplies the estimate of every waiting job by `ageing`, so none starves."""

    def __init__(self, discipline: str = "tqdp", ageing: float = 0.75) -> None:
        self.discipline = discipline
        self.ageing = ageing
        self.jobs: dict[Job, None] = {}
        self._latest: dict[str, Job] = {}
        self._arrivals = 0

    def job_for(self, client: str, now: float) -> Job:
        """The job that a submission from `client` belongs to."""
        job = self._latest.get(client)
        if job is None or now - job.extended > SAME_JOB:
            self._arrivals += 1
            job = self._latest[client] = Job(client, now, now, now)
            job.arrivals_seen, job.waiting_since = self._arrivals, now
        elif now - job.announced > SAME_JOB:
            # A steady trickle is one job that stays short, and would otherwise age nobody.
            self._arrivals += 1
            job.arrivals_seen += 1
            job.announced = now
        job.extended = now
        return job

    def enter(self, job: Job) -> None:
        self.jobs[job] = None

    def leave(self, job: Job) -> None:
        del self.jobs[job]
        if self._latest.get(job.client) is job:
            del self._latest[job.client]

    def forget(self, client: str) -> None:
        self._latest.pop(client, None)

    def started(self, job: Job, now: float) -> bool:
        """Reset a job's age, as it has had its turn; whether that may change the order."""
        aged = job.arrivals_seen < self._arrivals
        job.arrivals_seen, job.waiting_since = self._arrivals, now
        return aged and self.discipline == "tqdp"

    def ranked(
        self, jobs: Collection[Job], seconds: Callable[[Job], float], has_priorities: bool = False
    ) -> list[Job]:
        """Some of the jobs in the order to serve them, given the work that each has left."""
        if len(jobs) == 1:
            return list(jobs)

        def rank(job: Job) -> tuple[float, ...]:
            user = urgency(job.ready_buckets) if has_priorities else 0
            if self.discipline == "fifo":
                return user, job.arrived
            aged = seconds(job) * self.ageing ** (self._arrivals - job.arrivals_seen)
            return user, aged, job.waiting_since

        return sorted(jobs, key=rank)


def urgency(buckets: Iterable[SizeBucket]) -> float:
    """The best user's priority among the ready tasks of these buckets, negated."""
    return min((bucket.first().priority[0] for bucket in buckets), default=0)
