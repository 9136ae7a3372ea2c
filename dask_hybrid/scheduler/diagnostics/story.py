"""`dh.story`: why a task ran where it did, is still held, or was left to Dask.

`snapshot` gathers the facts, and they are put into sentences here.
"""

from __future__ import annotations

import ast
import asyncio
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.base import collections_to_expr, is_dask_collection
from dask.core import flatten

from dask_hybrid.core._compat import FinalizeCompute
from dask_hybrid.core.display import (
    EMULATED,
    Remarks,
    Summary,
    counted,
    duration,
)
from dask_hybrid.scheduler.diagnostics import snapshot
from dask_hybrid.scheduler.diagnostics.snapshot import ask_scheduler

if TYPE_CHECKING:
    from distributed import Client, Scheduler

VERSION = 1
MAX_SHOWN = 50
BATCH_SIZE = 100  # tasks read in one turn of the scheduler's event loop

_OUTCOMES = {
    "failed": "It raised an error.",
    "overtaken": "The other pool finished it first, so this attempt's result is not used.",
    "released": "It left unfinished: it was cancelled, ran out of GPU memory, or lost its worker.",
}
_WHY_LEFT_TO_DASK = {
    "data": "It is data that a client sent, not a task.",
    "plain": "Left to Dask: no hybrid function was found in it, and it need not be held back.",
    "pinned": "Left to Dask: workers= or resources= pins it, and the plugin respects that.",
    "actor": "Left to Dask: an actor cannot be held.",
    "shuffle": "Left to Dask: a P2P shuffle chooses the workers for its own outputs.",
    "unseen": "Dask placed it before the plugin was registered, or the journal has dropped it.",
    "unsent": "The plugin has not placed it: it was cancelled, or one of its inputs failed.",
}
_HELD = "Held by the plugin, which Dask shows as no-worker"
_UNKNOWN = (
    "Neither the scheduler nor the plugin's journal knows this key. Dask renames the tasks that "
    "it fuses, so ask by future, or by a prefix that dh.status lists."
)


def story(client: Client | None, key: Any, *more: Any) -> Any:
    """Why a task ran where it did, why it is still held, or why it was left to Dask.

    Parameters
    ----------
    client : distributed.Client
        Await the result if it is asynchronous.
    key, *more
        Keys, futures, Dask collections, or lists of them. A prefix, or the name of a hybrid
        function, stands for its latest tasks. A finished collection whose last tasks the plugin
        did not place stands for those of its graph that it did.

    Returns
    -------
    Story
        It prints as text, shows as HTML in a notebook, and has ``to_dict()``.

    Examples
    --------
    >>> future = client.submit(assign, points, centres)
    >>> print(dh.story(client, future))
    """
    subjects = list(_subjects([key, *more]))
    return ask_scheduler(client, _read_story, subjects, then=Story)


class Subject(NamedTuple):
    """The keys that were asked about, and those to describe if nothing can be told of them."""

    keys: list[Hashable]
    instead: list[Hashable]


def _subjects(given: Any) -> Iterator[Subject]:
    from distributed import Future

    if isinstance(given, Future):
        yield Subject([given.key], [])
    elif is_dask_collection(given):
        # As `dask.compute` submits it: fusion renames tasks.
        submitted = FinalizeCompute(collections_to_expr([given])).optimize()
        yield Subject(list(flatten(given.__dask_keys__())), list(submitted.__dask_graph__()))
    elif isinstance(given, str) and given.startswith("("):  # as the dashboard shows a tuple
        with suppress(ValueError, SyntaxError, TypeError):
            hash(parsed := ast.literal_eval(given))
            given = parsed
        yield Subject([given], [])
    elif isinstance(given, str | bytes | int | float) or _is_tuple_key(given):
        yield Subject([given], [])
    elif isinstance(given, Iterable):
        for item in given:
            yield from _subjects(item)
    else:
        raise TypeError(f"Expected a key, a future or a list of them, not {type(given).__name__}.")


def _is_tuple_key(given: Any) -> bool:
    return isinstance(given, tuple) and bool(given) and isinstance(given[0], str | bytes | int)


async def _read_story(scheduler: Scheduler, subjects: list[Subject]) -> dict[str, Any]:
    placed = snapshot.placed_keys(scheduler)
    keys: dict[Hashable, None] = {}
    for asked, instead in subjects:
        states = {scheduler.tasks[key].state for key in asked if key in scheduler.tasks}
        is_telling = states - {"memory", "released"} or not placed.isdisjoint(asked)
        graph = [] if is_telling else [key for key in instead if key in placed]
        keys.update(dict.fromkeys(graph or asked))
    tasks = []
    for key, attempts in snapshot.attempts(scheduler, keys).items():
        facts = snapshot.facts(scheduler, key, attempts)
        tasks.append(facts | {"explanation": list(_explain(facts))})
        if not len(tasks) % BATCH_SIZE:
            await asyncio.sleep(0)
    return {"version": VERSION, "tasks": tasks}


class Story(Summary):
    """What happened to some tasks, and why."""

    def _blocks(self) -> Iterator[str | Remarks]:
        if not (tasks := self._data["tasks"]):
            yield "No tasks."
        yield from (Remarks(task["key"], task["explanation"]) for task in tasks[:MAX_SHOWN])
        if more := len(tasks[MAX_SHOWN:]):
            yield f"And {more:,} more in to_dict()."
        if any(task["emulated"] for task in tasks):
            yield EMULATED


def _explain(task: dict[str, Any]) -> Iterator[str]:
    for attempt in task["attempts"]:
        yield _describe_attempt(attempt)
    if task["kept_to"]:
        yield (
            f"It is kept to the {task['kept_to'].upper()} pool: by .on(), a missing body, plain=, "
            "or where its input is or fits."
        )
    if task["left_to_dask"]:
        yield _WHY_LEFT_TO_DASK[task["left_to_dask"]]
        if task["workers"]:
            what = "It is" if task["state"] == "processing" else "Its value is"
            yield f"{what} on {', '.join(task['workers'])}."
    if task["hold"]:
        yield from _describe_hold(task["hold"])
    elif task["awaits_copy"]:
        yield f"{_HELD}, until a node is told to copy the ssdcache:: files that it reads."
    elif task["state"] == "waiting":
        yield f"It is waiting for {counted(task['waiting_on'], 'input')}."
    elif task["state"] == "no-worker" and all(each["outcome"] for each in task["attempts"]):
        yield "No running worker meets its restrictions; the plugin is not holding it."
    elif task["state"] is None and not task["attempts"]:
        yield _UNKNOWN


def _describe_attempt(attempt: dict[str, Any]) -> str:
    sentences = [
        f"Sent to {attempt['pool'].upper()} worker {attempt['worker']} "
        f"{duration(attempt['ago'])} ago: {attempt['why']}.",
    ]
    if attempt["estimates"]:  # a slice follows its input, with no plan
        sentences.append(_describe_estimates(attempt["estimates"]))
    if attempt["horizon"]:
        sentences.append(f"The plan had {duration(attempt['horizon'])} to go.")
    if attempt["path_after"]:
        sentences.append(f"The longest path after it was {duration(attempt['path_after'])}.")
    if attempt["transfer"] >= 0.001:
        sentences.append(f"Its input needed about {duration(attempt['transfer'])} to get there.")
    if not attempt["hybrid"]:
        sentences.append("It is a plain task, managed for its pool, files, memory or data.")
    if attempt["seconds"] is not None:
        sentences.append(f"It took {duration(attempt['seconds'])}.")
    elif attempt["outcome"]:
        sentences.append(_OUTCOMES.get(attempt["outcome"], "It finished."))
    else:
        sentences.append("It has not finished yet.")
    return " ".join(sentences)


def _describe_estimates(estimates: dict[str, float | None]) -> str:
    each = [
        f"{pool.upper()} {'not yet measured' if seconds is None else duration(seconds)}"
        for pool, seconds in sorted(estimates.items())
    ]
    only = "; no other pool could run it" if len(each) == 1 else ""
    return f"Estimates: {', '.join(each)}{only}."


def _describe_hold(hold: dict[str, Any]) -> Iterator[str]:
    if not hold["can_run"]:
        why = hold["stranded"] or "no running worker can take them."
        yield f"{_HELD}. Tasks like it are waiting: {why}"
        return
    if hold["window_full"]:
        yield f"{_HELD}, until the results of earlier tasks like it are consumed, to spare memory."
    else:
        yield f"{_HELD}, until a slot that suits it is about to be free."
    shares = [f"{tasks:,} to the {pool.upper()}s" for pool, tasks in hold["planned"].items()]
    jobs_ahead = hold["jobs_ahead"]
    ahead = f"Its job is behind {counted(jobs_ahead, 'other')}. " if jobs_ahead else ""
    yield (
        f"{ahead}Ready tasks of its kind: {hold['alike']:,}. The plan gives "
        f"{' and '.join(shares)}. {_describe_estimates(hold['estimates'])}"
    )
