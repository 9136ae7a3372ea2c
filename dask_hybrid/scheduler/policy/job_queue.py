"""The order of jobs: shortest first with ageing (TQDP), or by arrival."""

from __future__ import annotations

from collections.abc import Callable

from dask_hybrid.scheduler.policy.tasks import Job

SAME_JOB = 0.1  # a client's submissions at most this many seconds apart are one job
RANKED = 256  # of a very long queue, so many at each end: the oldest outrank all between by age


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
        if aged and self.discipline == "tqdp":
            self.jobs[job] = self.jobs.pop(job)  # keeps them in order of age
            return True
        return False

    def ranked(self, seconds: Callable[[Job], float], has_priorities: bool = False) -> list[Job]:
        """The jobs in the order to serve them, given the work that each has left."""
        if len(self.jobs) == 1:
            return list(self.jobs)
        jobs = list(self.jobs)
        if len(jobs) > 2 * RANKED:
            jobs = [job for job in jobs if job.ready]
            if has_priorities:
                jobs.sort(key=urgency)
            jobs[RANKED:-RANKED] = []

        def rank(job: Job) -> tuple[float, ...]:
            user = urgency(job) if has_priorities else 0
            if self.discipline == "fifo":
                return user, job.arrived
            aged = seconds(job) * self.ageing ** (self._arrivals - job.arrivals_seen)
            return user, aged, job.waiting_since

        return sorted(jobs, key=rank)


def urgency(job: Job) -> float:
    """The best user's priority among a job's ready tasks, negated."""
    return min((task.priority[0] for bucket in job.buckets() if (task := bucket.peek())), default=0)
