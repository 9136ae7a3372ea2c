"""What a function's code does and what it refers to, wherever in its file it stands.

`code_digest` is the short digest under which durations are learned. It is taken whenever a hybrid
function is defined, so it must be cheap, and the history on disk holds it, so it must not change.
`analyse` is for the hasher, so that comments and moved lines change no result's key.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_DEPTH = 3  # of functions that close over functions


def code_digest(*bodies: Any) -> str:
    """A digest of what the bodies do, which is equal across processes.

    It ignores the values that they close over, which often change with each iteration.
    """
    outlines = [_outline(body, _DEPTH) for body in bodies]
    return hashlib.blake2b(repr(outlines).encode(), digest_size=6).hexdigest()


def closed_over(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that `function` uses, with their values."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_outline(c, depth) for c in value.co_consts]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if not callable(value):
        return repr(value)
    if isinstance(value, partial):
        return _outline(value.func, depth)
    value = inspect.unwrap(getattr(value, "__func__", value))
    if not isinstance(value, FunctionType):
        return getattr(value, "__name__", type(value).__name__)
    inner = [part for part in closed_over(value).values() if callable(part)] if depth else []
    return _outline(value.__code__, depth), [_outline(part, depth - 1) for part in inner]


_PADDING = frozenset({"NOP", "EXTENDED_ARG", "CACHE", "NOT_TAKEN"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NAMED = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_VARIABLE = (
    "LOAD_FAST",
    "LOAD_FAST_CHECK",
    "LOAD_DEREF",
    "LOAD_CLASSDEREF",
    "LOAD_FROM_DICT_OR_DEREF",
)
_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"}
)
_ENVIRONMENT = frozenset({"environ", "environb", "getenv", "getenvb", "expandvars"})
_TEST = re.compile("POP_JUMP|CONTAINS_OP|TO_BOOL|IS_OP")
_QUERY_VARIABLE = re.compile(r"(?<![\w.])@([A-Za-z_]\w*)")

#: It is among the attributes of code that has a ``try``.
HANDLER = "except"

#: A name and the attributes that are taken of it, as in ``np.linalg.norm``.
Dotted = tuple[str, ...]


class Import(NamedTuple):
    module: str
    level: int
    path: Dotted  # from the module to what is bound
    variable: str
    binds_package: bool  # `import a.b` binds `a`

    def absolute(self, package: str | None) -> str:
        """The module's whole name, for a statement in `package`."""
        return resolve_name("." * self.level + self.module, package)


class _Op(NamedTuple):
    name: str
    value: Any


@dataclass
class Analysis:
    """Of a code object and those nested in it."""

    digest: bytes = b""
    globals: set[Dotted] = field(default_factory=set)
    variables: set[Dotted] = field(default_factory=set)
    imports: list[Import] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    #: The globals, enclosing variables and attributes that it assigns to or alters.
    assigned: set[str] = field(default_factory=set)
    #: Those that it tests, as in `if model is None` or `if path not in self.loaded`.
    tested: set[str] = field(default_factory=set)
    #: The environment variables that it reads. "" stands for one whose name is not written out.
    environment: set[str] = field(default_factory=set)

    def absorb(self, inner: Analysis) -> None:
        self.imports += inner.imports
        for name, found in vars(inner).items():
            if isinstance(found, set):
                getattr(self, name).update(found)


@lru_cache(maxsize=4096)
def analyse(code: CodeType) -> Analysis:
    analysis = Analysis()
    ops: list[_Op] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    # Padding comes and goes with line breaks, so a jump's target is counted in real operations.
    offsets = [each.offset for each in instructions for _ in _split(each)]
    for each in instructions:
        if each.opname == "CALL_KW":  # From Python 3.13, keywords look like any other constant.
            ops[-1] = ops[-1]._replace(name="KW_NAMES")
        if each.opcode in _JUMPS:
            ops.append(_Op(each.opname, bisect_left(offsets, each.argval)))
        elif each.opcode in dis.hasconst:
            ops.append(_Op(each.opname, code.co_consts[each.arg or 0]))
        else:
            ops += _split(each)
    handlers = [
        ([bisect_left(offsets, at) for at in (e.start, e.end, e.target)], e.depth, e.lasti)
        for e in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    text = []
    for op, following in zip(ops, [*ops[1:], None], strict=True):
        if not following or following != ("STORE_NAME", "__firstlineno__"):
            text.append((op.name, _constant(op.value, analysis)))
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    # Left out: CO_NESTED, and the flags for docstrings and `from __future__`.
    shape = signature, code.co_flags & 0x3AF, code.co_varnames, code.co_freevars
    analysis.digest = hashlib.sha256(ascii((shape, text, handlers)).encode()).digest()
    _find_references(ops, code.co_freevars, analysis)
    analysis.imports += _find_imports(ops)
    if any(_ENVIRONMENT.intersection(each.path) - {each.variable} for each in analysis.imports):
        analysis.environment.add("")  # It goes by another name.
    return analysis


def _split(instruction: dis.Instruction) -> list[_Op]:
    """From Python 3.13, two operations on variables become one if they share a line."""
    name = instruction.opname.replace("_BORROW", "")
    if instruction.opcode not in _NAMED:
        named = instruction.opname == "LOAD_SMALL_INT"
        return [_Op("LOAD_CONST" if named else name, instruction.arg)]
    if isinstance(instruction.argval, tuple):
        halves = zip(name.replace("FAST_", "FAST ").split(), instruction.argval, strict=True)
        return [_Op(half, value) for half, value in halves]
    return [_Op(name, instruction.argval)]


def _constant(value: Any, analysis: Analysis) -> Any:
    if isinstance(value, CodeType):
        inner = analyse(value)
        analysis.absorb(inner)
        return ["code", value.co_name, inner.digest]
    if isinstance(value, frozenset):
        return ["set", sorted(map(ascii, value))]
    if isinstance(value, tuple):
        return tuple(_constant(item, analysis) for item in value)
    return ["int", hex(value)] if type(value) is int else value


def _find_references(ops: list[_Op], enclosing: tuple[str, ...], analysis: Analysis) -> None:
    for at, (name, value) in enumerate(ops):
        if name in _GLOBAL or name in _VARIABLE:
            end = _skip(ops, at + 1, _ATTRIBUTE)
            dotted = tuple(op.value for op in ops[at:end])
            (analysis.globals if name in _GLOBAL else analysis.variables).add(dotted)
            if not _ENVIRONMENT.isdisjoint(dotted):
                analysis.environment.add(_variable_read(ops, dotted, end))
            # A local variable is gone after the call, though its attributes need not be.
            lasting = dotted[1:] if name.startswith("LOAD_FAST") else dotted
            is_own = lasting is dotted or value in ("self", "cls")
            if _alters(ops, dotted, end):
                analysis.assigned.update(lasting)
            if is_own and (dotted[-1] == "get" or _tests(ops, end)):
                analysis.tested.update(lasting)
        elif name in _ATTRIBUTE:
            analysis.attributes.add(value)
        elif name == "PUSH_EXC_INFO" and ops[at + 1].name != "WITH_EXCEPT_START":
            analysis.attributes.add(HANDLER)
        elif name in ("STORE_GLOBAL", "STORE_ATTR") or (
            name == "STORE_DEREF" and value in enclosing
        ):
            analysis.assigned.add(value)
        elif name in ("LOAD_CONST", "RETURN_CONST") and not _continues_path(ops, at):
            for text in _strings(value):
                analysis.strings.add(text)
                # pandas reads `@name` in a query from the caller's globals.
                analysis.globals.update((found,) for found in _QUERY_VARIABLE.findall(text))
    if {("hasattr",), ("getattr",)} & analysis.globals:
        analysis.tested |= analysis.strings
    if {"KeyError", "AttributeError", "NameError"} & {dotted[0] for dotted in analysis.globals}:
        analysis.tested |= analysis.assigned


def _variable_read(ops: list[_Op], dotted: Dotted, end: int) -> str:
    """The name in ``os.environ["NAME"]`` or ``os.getenv("NAME", "default")``; otherwise ""."""
    start = _skip(ops, end, ("PUSH_NULL",))
    stop = _skip(ops, start, ("LOAD_CONST",))
    is_lookup = dotted[-1] in ("environ", "get", "getenv") and stop > start
    if is_lookup and ops[stop].name in ("BINARY_SUBSCR", "PRECALL", "CALL"):
        return ops[start].value if isinstance(ops[start].value, str) else ""
    return ""


def _continues_path(ops: list[_Op], at: int) -> bool:
    """Whether a constant only looks absolute, as in ``f"{root}/usr"`` or ``root + "/usr"``."""
    if not (isinstance(ops[at].value, str) and ops[at].value.startswith("/")):
        return False
    later = [op.name for op in ops[at + 1 :]]
    in_text = ops[at - 1].name.startswith("FORMAT_") and "BUILD_STRING" in later
    return in_text or ops[at + 1 : at + 2] in ([("BINARY_OP", 0)], [("BINARY_OP", 13)])  # + and +=


def _skip(ops: list[_Op], at: int, names: tuple[str, ...]) -> int:
    while at < len(ops) and ops[at].name in names:
        at += 1
    return at


def _alters(ops: list[_Op], dotted: Dotted, end: int) -> bool:
    if len(dotted) > 1 and dotted[-1] in _MUTATORS:
        return True
    after = _skip(ops, end, (*_VARIABLE, "LOAD_CONST", "BUILD_TUPLE"))
    return after < len(ops) and ops[after].name in ("STORE_SUBSCR", "STORE_ATTR", "COPY")


def _tests(ops: list[_Op], end: int) -> bool:
    after = _skip(ops, end, ("LOAD_CONST",))
    return after < len(ops) and _TEST.match(ops[after].name) is not None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _strings(item)


def _find_imports(ops: list[_Op]) -> Iterator[Import]:
    for at, (name, module) in enumerate(ops):
        if name != "IMPORT_NAME":
            continue
        level, members = ops[at - 2].value, ops[at - 1].value
        stores = (op.value for op in ops[at + 1 :] if op.name.startswith("STORE_"))
        if members is None:
            yield Import(module, level, (), next(stores), ops[at + 1].name != "IMPORT_FROM")
        elif members == ("*",):
            yield Import(module, level, (), "*", False)
        else:
            yield from (Import(module, level, (member,), next(stores), False) for member in members)
