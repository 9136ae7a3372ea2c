"""One link of a linear chain, and the rules that the user's declarations put on a chain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.step import Step, name_of, step_of, wrappers
from dask_hybrid.pipeline.costs import Rule

Kind = Literal["map", "filter", "flatten", "block"]


@dataclass(frozen=True)
class Op:
    """One operation of a chain, with all its other arguments bound.

    Attributes
    ----------
    kind
        What `call` does. ``"map"``: an element to an element. ``"filter"``: an element to
        whether it is kept. ``"flatten"``: an element to several. ``"block"``: a whole partition
        or chunk to another.
    function
        The function as the user gave it, if the operation is one call of it.
    trusted
        It is a declared step or Dask's own, so it may be run an extra time or skipped.
    fixed_because
        Why it cannot trade places, whatever was declared.
    """

    name: str
    kind: Kind
    call: Callable[[Any], Any]
    function: Any = None
    trusted: bool = False
    fixed_because: str | None = None
    inner: tuple[Step, ...] = ()  # every step that it calls, directly or not

    @property
    def step(self) -> Step | None:
        return step_of(self.function)

    @property
    def hybrid(self) -> Hybrid | None:
        return hybrid_of(self.function)

    def apply(self, partition: Any) -> Any:
        """Run it on a whole partition."""
        if self.kind == "block":
            return self.call(partition)
        if self.kind == "flatten":
            return list(chain.from_iterable(map(self.call, partition)))
        return list((map if self.kind == "map" else filter)(self.call, partition))


def hybrid_of(function: Any) -> Hybrid | None:
    """The hybrid function that `function` is, inside whatever partials and declarations."""
    return next((each for each in wrappers(function) if isinstance(each, Hybrid)), None)


def cache_obstacle(name: str, trusted: bool, steps: Iterable[Step]) -> str | None:
    """Why nothing may be cached at or after an operation, if so."""
    if not trusted:
        return f"{name} is not declared with dh.step, so it may have side effects"
    for each in steps:
        if each.random or each.cache is False:
            return f"{each.__name__} {'is random' if each.random else 'has cache=False'}"
    return None


def rules_for(ops: Sequence[Op], *, check: bool = True) -> list[Rule]:
    """The planner's rules for a chain. Pass ``check=False`` if it is only part of a pipeline.

    Raises
    ------
    ValueError
        If `after` has a cycle, or the order as written breaks it.
    """
    functions = [op.function for op in ops]
    rules = []
    for i, op in enumerate(ops):
        step = op.step
        after: set[int] = set()
        for predecessor in step.after if step else ():
            found = predecessor.find(functions)
            after.update(j for j in found if j < i)
            if check and found and min(found) >= i:
                raise order_error(op.function, functions[found[-1]], functions)
        rules.append(
            Rule(
                op.name,
                movable=bool(step and step.movable),
                after=frozenset(after),
                cache=step.cache if step else next((s.cache for s in op.inner[:1]), False),
                blocks_cache=cache_obstacle(op.name, op.trusted, op.inner),
                fixed_because=op.fixed_because,
            )
        )
    return rules


def order_error(early: Any, late: Any, functions: Sequence[Any]) -> ValueError:
    """The error for a step that is written before one that it must follow."""
    trails = [[early, late]]
    seen = {id(late)}
    for trail in trails:
        if trail[-1] is early:
            names = " after ".join(map(name_of, trail))
            return ValueError(f"The steps' after= form a cycle: {names}. Remove one of them.")
        step = step_of(trail[-1])
        for predecessor in step.after if step else ():
            for found in (functions[i] for i in predecessor.find(functions)):
                if id(found) not in seen:
                    seen.add(id(found))
                    trails.append([*trail, found])
    return ValueError(
        f"{name_of(early)} is declared with after={name_of(late)}, but is written before it. "
        "Swap them, or change after=."
    )
