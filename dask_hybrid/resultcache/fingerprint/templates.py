"""The paths that code puts together, as in ``f"{ROOT}/part-{i}.npy"`` or ``name + ".csv"``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from dask_hybrid.resultcache.fingerprint import names

_PASSING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE")
_ADDITIONS = (0, 13)  # the arguments of BINARY_OP for + and +=


class Name(NamedTuple):
    """A global or enclosing variable."""

    name: str


#: Text, variables, and None for what only running the code would tell.
Template = tuple[str | Name | None, ...]
_UNKNOWN: Template = (None,)


def find(operations: Iterable[tuple[str, Any, int]]) -> tuple[set[Template], set[str]]:
    """The strings that are joined from parts, and the constants that only continue one.

    `operations` are names, arguments and effects on the stack. Branches are ignored.
    """
    stack: list[Template] = []
    joined: list[Template] = []
    continuing: list[str] = []
    constants: list[str] = []
    for name, value, effect in operations:
        if name == "BUILD_STRING" or (name == "BINARY_OP" and value in _ADDITIONS):
            operands = [stack.pop() if stack else _UNKNOWN for _ in range(1 - effect)][::-1]
            continuing += [p[0] for p in operands[1:] if len(p) == 1 and isinstance(p[0], str)]
            joined = [each for each in joined if all(each is not part for part in operands)]
            stack.append(tuple(part for operand in operands for part in operand))
            joined.append(stack[-1])
        elif name == "LOAD_CONST" and isinstance(value, str):
            stack.append((value,))
            constants.append(value)
        elif name in ("LOAD_GLOBAL", "LOAD_DEREF") and effect == 1:
            stack.append((Name(value),))
        elif not (name in _PASSING and effect == 0):
            stack = stack + [_UNKNOWN] * effect if effect >= 0 else stack[:effect]
            if stack and not name.startswith(("POP", "STORE", "JUMP")):
                stack[-1] = _UNKNOWN
    only = {text for text in continuing if continuing.count(text) == constants.count(text)}
    return {each for each in joined if any(each)}, only


def patterns(templates: Iterable[Template], variables: Mapping[str, Any]) -> Iterator[str]:
    """For each template that reads as a path, the glob of all that it can become."""
    for template in templates:
        pattern = ""
        for part in template:
            value = variables.get(part.name) if isinstance(part, Name) else part
            if isinstance(value, str | PurePath):
                pattern += str(value)
            elif not pattern.endswith("*"):
                pattern += "*"
        # Where the folder is unknown it is an argument, and watched as one.
        if pattern.startswith("*/"):
            continue
        if names.looks_like_path(pattern) or len(pattern.partition("*")[0]) > 2:
            yield pattern
