"""What has been consumed, and its form in a state dict. docs/stream.md has the format."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_hybrid.pipeline.ops import Op, rules_for
from dask_hybrid.pipeline.planning.search import segments
from dask_hybrid.stream.batching.shuffle_buffer import Advance
from dask_hybrid.stream.options import whole
from dask_hybrid.stream.stages.planning import Route

VERSION = 1
_DIFFERENCES = {
    "kind": "is of a Dask {old}, and this is a Dask {new}",
    "samples": "is of {old} samples, and this has {new}",
    "pieces": "is of data that is partitioned differently",
    "steps": "is of the steps {old}, and this has {new}",
    "code": "is from before a step or its arguments changed",
    "source": "is of other data, or of files that have changed since",
}


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0
    finished: list[list[int]] = field(default_factory=list)  # ranges of shares, sorted and apart
    partial: dict[int, int] = field(default_factory=dict)  # by share, its last consumed key

    @property
    def first_unfinished(self) -> int:
        return self.finished[0][1] if self.finished and not self.finished[0][0] else 0

    def is_finished(self, share: int) -> bool:
        at = bisect_right(self.finished, share, key=lambda span: span[0])
        return bool(at) and share < self.finished[at - 1][1]

    def touches(self, start: int, stop: int) -> bool:
        """Whether anything of these shares has been consumed."""
        spans = [*self.finished, *([share, share + 1] for share in self.partial)]
        return any(first < stop and start < end for first, end in spans)

    def advance(self, by: Advance) -> None:
        self.batches += 1
        for share, key in by.items():
            if key is not None:
                self.partial[share] = key
                continue
            self.partial.pop(share, None)
            spans = self.finished
            at = bisect_right(spans, share, key=lambda span: span[0])
            spans.insert(at, [share, share + 1])
            for left in (at, at - 1):
                if 0 <= left < len(spans) - 1 and spans[left][1] == spans[left + 1][0]:
                    spans[left][1] = spans.pop(left + 1)[1]


def to_state(
    position: Position, route: Route, settings: dict[str, Any], data: dict[str, Any]
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batches": position.batches,
        "finished": [list(span) for span in position.finished],
        # Many JSON readers round a 64-bit number.
        "partial": {str(share): f"{key:x}" for share, key in position.partial.items()},
        "plan": {name: list(v) if type(v) is tuple else v for name, v in vars(route).items()},
        "settings": dict(settings),
        "data": {name: list(v) if type(v) is list else v for name, v in data.items()},
    }


def from_state(
    state: Any, ops: Sequence[Op], settings: dict[str, Any], data: dict[str, Any]
) -> tuple[Position, Route]:
    """Raises ValueError, with the reason, unless `state` is one of a stream like this."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict takes the dict that state_dict() gave, not a {type(state).__name__}."
        )
    if "version" in state and state["version"] != VERSION:
        raise ValueError(
            f"The state has version {state['version']!r}, and this dask-hybrid reads only "
            f"{VERSION}. Load it with the release that saved it."
        )
    try:
        state["version"]
        difference = _difference(state, settings, data)
        if not difference:
            return _position(state), _route(state["plan"], ops)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"This is not a stream's state, or it is damaged: {what}") from None
    raise ValueError(
        f"The state {difference}. Build the stream as it was, or start that epoch again with "
        f"set_epoch({state.get('epoch', 0)})."
    )


def _difference(
    state: Mapping[str, Any], settings: dict[str, Any], data: dict[str, Any]
) -> str | None:
    for name, value in settings.items():
        if (old := state["settings"][name]) != value:
            hint = " (each rank saves and loads its own)" if name == "rank" else ""
            return f"was saved with {name}={old!r}, and this stream has {name}={value!r}{hint}"
    for name, text in _DIFFERENCES.items():
        old, new = state["data"][name], data[name]
        if (list(old) if isinstance(old, tuple) else old) != new:
            return text.format(old=old, new=new)
    return None


def _position(state: Mapping[str, Any]) -> Position:
    finished = [
        [whole(n, "a share", 0) for n in (start, stop)] for start, stop in state["finished"]
    ]
    bounds = [bound for span in finished for bound in span]
    if bounds != sorted(set(bounds)):
        raise ValueError("the finished shares are out of order")
    partial = {int(share): int(key, 16) for share, key in state["partial"].items()}
    if not all(0 <= key < 1 << 64 for key in partial.values()):
        raise ValueError("a key is out of range")
    epoch, batches = (whole(state[name], name, 0) for name in ("epoch", "batches"))
    return Position(epoch, batches, finished, partial)


def _route(plan: Mapping[str, Any], ops: Sequence[Op]) -> Route:
    rules = rules_for(ops)

    def permitted(given: Sequence[Any]) -> tuple[int, ...]:
        order = tuple(whole(index, "a step", 0) for index in given)
        runs = segments([rule.movable for rule in rules])
        if (
            len(order) != len(ops)
            or any(sorted(order[run.start : run.stop]) != list(run) for run in runs)
            or any(not rules[index].after <= set(order[:n]) for n, index in enumerate(order))
        ):
            raise ValueError("the steps' declarations do not permit its order")
        return order

    order = permitted(plan["order"])
    # Caching and placement change no value, so what no longer suits the steps is only dropped.
    cached = [
        n
        for n in sorted({whole(n, "a cache point", 1) for n in plan["cached"]})
        if n <= len(ops) and not any(rules[index].blocks_cache for index in order[:n])
    ]
    near = min(whole(plan["near"], "near", 0), len(ops) - max(cached, default=0))
    following = None if plan["next_order"] is None else permitted(plan["next_order"])
    return Route(order, tuple(cached), near, following)
