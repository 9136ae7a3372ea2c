"""One recording: it watches each call of a step, and takes the events that the hooks send.

The cache and the profiler start one with `hooks.recorded`.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from time import perf_counter
from types import FrameType
from typing import Any

from dask_hybrid.core.display.formatting import abridged
from dask_hybrid.core.hashing.errors import UnhashableError, describe_error, redact
from dask_hybrid.core.hashing.mentions import Mentions, Reach, gather, strings_in
from dask_hybrid.functions.observing import Observer, loaded_unobserved, observer
from dask_hybrid.functions.step import wrappers
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from dask_hybrid.optimizer.resultcache.input_versions import (
    ENVIRONMENT,
    PATH,
    TREE,
    VARIABLE,
    WORKING_DIRECTORY,
    InputSource,
    NoVersionError,
    absent_name,
)
from dask_hybrid.optimizer.resultcache.invalidation import Record
from dask_hybrid.optimizer.resultcache.recording import names, randomness, reach
from dask_hybrid.optimizer.resultcache.recording.loaders import Loaders, state_of
from dask_hybrid.optimizer.resultcache.recording.reads import ReadLog, Shared

# What happens under these is about code, a log or the machine, and is no input.
_HOUSEKEEPING = (
    *("importlib._bootstrap", "importlib._bootstrap_external", "importlib.metadata"),
    *("importlib_metadata", "linecache", "inspect", "platform", "ctypes.util", "threadpoolctl"),
    *("logging", "loguru._handler", "loguru._file_sink", "loguru._better_exceptions"),
    *("numba.core", "cupy.cuda"),
    *("dask_hybrid.core.config", "dask_hybrid.devices.current", "dask_hybrid.filecache"),
    "dask_hybrid.core.storage",
)
LEAVES_FILE = "writes a file, which a hit would not do; return the data instead"
_MOST_ABSENT = 64  # named files that do not exist; more are not paths but text


class Recorder(Observer):
    """The recording of one computation, which runs in the thread that made this.

    Attributes
    ----------
    overhead
        The seconds that watching the steps has taken.
    """

    def __init__(
        self,
        mentions: Mentions,
        root: FrameType,
        declared: Sequence[str] | None,
        *,
        remote: bool,
    ) -> None:
        self.mentions = mentions
        self.log = ReadLog(mentions.strings)
        self.loaders = Loaders(mentions)
        self.overhead = 0.0
        self.is_open = True
        self._older_threads = set(threading.enumerate())
        self._uses_threads = reach.uses_threads(mentions.reach)
        self._root, self._thread = root, threading.get_ident()
        self._declared, self._looks_up_remote = declared, remote
        self._has_inputs = bool(declared)  # whether any ``inputs=`` gave a name
        self._step: Any = None  # the outermost that is running
        self._reader = reach.hidden_reader(mentions.reach)
        self._given: set[str] = set()  # the strings that such a reader may have got
        self._suffixes = names.suffixes_in(mentions)
        self._loading: list[Record] = []  # those of the setups that are running
        self._loads = 0
        self._obstacles: dict[Any, str] = {}  # by step; they are in the record's refusal too
        self._unseeded: set[Any] = set()  # the steps that made a generator which may have no seed
        self._code_of: dict[Any, Mentions] = {}
        self._draws = randomness.GlobalDraws(
            self.note_draw, pythons=reach.may_use_pythons_generator(mentions.reach)
        )

    @property
    def record(self) -> Record:
        return self.log.record

    def start(self) -> None:
        """Record what the code, the constants and the data show."""
        mentions = self.mentions
        undeclared = Reach() if self._declared else mentions.undeclared
        # A collection's inputs=[] cannot stand for arguments, since only a step's are seen.
        if what := reach.obstacle(mentions.reach, undeclared, unknown=self._declared is None):
            self.refuse(what)
        strings = mentions.strings | names.implied_paths(mentions)
        self._name_files(strings.union(strings_in(mentions.collections if self._reader else ())))
        for filesystem, path in mentions.handles:
            self.read(filesystem, [path], PATH)
        for filesystem, path in mentions.folders:
            self.read(filesystem, [path], TREE)
        variables = reach.variables_behind(mentions.reach)
        variables.update("HOME" for text in strings if text.startswith("~/"))
        for name in variables.union(*mentions.environment):
            self.log.add(InputSource(VARIABLE if name else ENVIRONMENT, name))
        if reach.uses_working_directory(mentions.reach) or any(s[:3] == "../" for s in strings):
            self.log.add(InputSource(WORKING_DIRECTORY, ""))
        self.loaders.acquire(dict(self.record.versions))

    def finish(self) -> None:
        self.is_open = False
        if path := self.log.left_behind():
            self.refuse(f"{LEAVES_FILE}, such as {path}")
        if self._reader and self.mentions.functions and not self._has_inputs:
            # These do not count by being named, so inputs=[] is not enough.
            tables = names.local_paths(strings_in(self.mentions.tables))
            folders = filter(os.path.isdir, names.local_paths(self._given))
            places = (*filter(names.is_url, self._given), *folders)
            if place := min(places, default=None) or next(filter(os.path.isfile, tables), None):
                self.refuse(
                    f"reaches {self._reader} and names a folder, a URL or a table of files; list"
                    f" those that it reads in inputs=, such as {redact(place)}"
                )
        self.loaders.add_to(self.record)

    def findings(self, step: Any) -> tuple[str | None, str | None]:
        """For a profile: why nothing may be stored at or after `step`, and why it may be random."""
        if step not in self._code_of:
            self._code_of[step] = gather(self.safely(lambda: Fingerprinter().of(step).notes) or ())
        code, title = self._code_of[step], title_of(step)
        what = reach.obstacle(code.reach, code.undeclared)
        chance = None
        if step in self._unseeded or reach.source_of_chance(code.reach):
            chance = f"{title} makes a generator that may have no seed; if it has, say cache=True"
        return self._obstacles.pop(step, None) or (what and f"{title} {what}"), chance

    def safely(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` unrecorded. If it fails, the result is not stored, and that is all."""
        token, began = observer.set(None), perf_counter()
        try:
            return function(*args)
        except (NoVersionError, UnhashableError) as error:
            self.record.refuse(str(error))
        except Exception as error:
            self.record.refuse(f"what it read could not be recorded ({describe_error(error)})")
        finally:
            observer.reset(token)
            if token.old_value is self and threading.get_ident() == self._thread:
                self.overhead += perf_counter() - began

    def may_use(self, thread: threading.Thread, *, is_read: bool) -> bool:
        """Whether an event in another thread counts. Needless reads cost less than refusals do."""
        if (
            thread.name.startswith("asyncio_")
            and "run_in_executor" not in self.mentions.reach.names
        ):
            return False  # `to_thread` passes on the context.
        is_new = thread not in self._older_threads
        return (is_new or self._uses_threads) if is_read else (is_new and self._uses_threads)

    def loaders_running(self) -> list[Record] | None:
        """The records of the loaders that the event in hand is under; None if it is no input."""
        found, stacks = list(self._loading), [sys._getframe(1)]
        if self.loaders.by_code and threading.get_ident() != self._thread:
            stacks.append(sys._current_frames()[self._thread])  # which is waiting for this one
        for start in stacks:
            frame: FrameType | None = start
            while frame is not None and frame is not self._root:
                module = frame.f_globals.get("__name__")
                if start is stacks[0] and _is_housekeeping(module, frame.f_code.co_qualname):
                    return None
                if state := self.loaders.by_code.get(id(frame.f_code)):
                    found.append(state.record)
                frame = frame.f_back
        return found

    def read(self, filesystem: Any, paths: Sequence[str], kind: str, shared: Shared = ()) -> None:
        """Record paths on a filesystem, where None is the local one."""
        if filesystem is None:
            for path in paths:
                self.log.read(path, kind, shared)
        elif self._looks_up_remote or shared:
            self.log.read_remote(filesystem, paths, kind, shared)

    def read_input(self, name: str) -> None:
        """Record a path, a glob or a URL that ``inputs=`` gave."""
        filesystem, path = names.locate(os.path.expanduser(name), self.mentions)
        is_file = filesystem is None and os.path.isfile(path)
        is_web_file = name.rpartition("::")[2].startswith("http") and "*" not in name
        self.read(filesystem, [path], PATH if is_file or is_web_file else TREE)

    def refuse(self, what: str, shared: Shared = ()) -> None:
        """Store nothing that comes of the running code, which does `what`."""
        functions = sorted({name.rpartition(">.")[2] for name, _ in self.mentions.functions})
        code = f"the code of {abridged(functions, 4)}" if functions else "a function"
        reason = f"{code if self._step is None else title_of(self._step)} {what}"
        self._obstacles.setdefault(self._step, reason)
        for record in (self.record, *shared):
            record.refuse(reason)

    def note_draw(self, generator: str, *, may_be_seeded: bool = False) -> None:
        # Building a model draws its first weights.
        if self._step is None or self._step in self._obstacles or self.loaders_running() != []:
            return
        if may_be_seeded:
            self._unseeded.add(self._step)
        else:
            advice = "declare it random=True" + (", and use dh.rng()" * (generator != "dh.rng()"))
            self.refuse(f"draws from {generator}, so it is treated as random; {advice}")

    def call_step(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = partial(step.__wrapped__, *args, **kwargs)
        if not self.is_open:
            return call()
        generators = self.safely(self.note_arguments, step, args, kwargs) or []
        result = self.watch(step, call, generators)
        if isinstance(result, Iterator) and type(result).__module__ in ("builtins", "itertools"):
            return _watched_items(step, result)  # Its work has yet to be done.
        return result

    def watch(self, step: Any, call: Callable[[], Any], given: Sequence[Any] = ()) -> Any:
        """Make `call`, which does the work of `step`, and was `given` these generators."""
        if not self.is_open or self._step is not None or threading.get_ident() != self._thread:
            return call()
        began, generators = perf_counter(), [*self.mentions.generators, *given]
        states, loads = randomness.states_of(generators), self._loads + self.loaders.misses
        self._step = step
        try:
            with self._draws.watching(step, lambda: self._loads + self.loaders.misses != loads):
                self.overhead += perf_counter() - began
                try:
                    result = call()
                except StopIteration as stop:  # A bag would take it for the partition's end.
                    raise RuntimeError(f"The step {step.__name__} raised StopIteration.") from stop
                ended = perf_counter()
            if randomness.states_of(generators) != states:
                self.note_draw("a generator that it holds or was given")
        finally:
            self._step = None
        self.overhead += perf_counter() - ended
        return result

    @contextmanager
    def loading(self, holder: Any) -> Iterator[None]:
        if not self.is_open:  # This thread has outlived it.
            loaded_unobserved.add(holder)
        self._loads += 1
        state = state_of(holder)
        self._loading.append(state.record)
        try:
            yield
        finally:
            self._loading.pop()
            # It may have been emptied meanwhile, and will hold this value all the same.
            state_of(holder).record.absorb(Record(state.record.versions))

    def note_arguments(self, step: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Record the files of one call, and return its generators."""
        before, values = len(self.record.versions), (*args, *kwargs.values())
        found = names.Arguments(is_thorough=bool(self._reader))
        found.walk(values)
        self._name_files(found.strings, words=[each for each in values if isinstance(each, str)])
        if step.inputs is not None:
            self._declare(step, args, kwargs)
        if len(self.record.versions) > before and self.loaders.states:
            self.loaders.check_named(dict(islice(self.record.versions.items(), before, None)))
        return found.generators

    def _declare(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        token = observer.set(self)  # It may read a manifest.
        try:
            declared = names.declared_inputs(step.inputs, args, kwargs)
        except Exception as error:
            raise NoVersionError(
                f"inputs= of {title_of(step)} must give paths, globs or URLs, such as for this"
                f" call, where it failed with {describe_error(error)}"
            ) from None
        finally:
            observer.reset(token)
        for name in declared:
            self._has_inputs = True
            self.read_input(name)

    def _name_files(self, strings: Iterable[str], words: Iterable[str] = ()) -> None:
        """Record those of `strings` that are files. `words` need not read as paths."""
        absent: list[str] = []
        paths = {*names.local_paths(strings), *filter(os.path.isfile, words)}
        if self._reader:
            self._given.update(strings, (f"./{word}" for word in words if word.isalnum()))
            paths.update(filter(names.is_bare_name, words))
        for path in paths:
            if os.path.isfile(path):
                sidecars = filter(os.path.isfile, names.sidecars(path, self._suffixes))
                self.read(None, [path, *sidecars], PATH)
            elif self._reader and _has_folder(path) and not os.path.lexists(path):
                self.log.read(path)
            elif len(absent) <= _MOST_ABSENT and not os.path.lexists(path):
                absent.append(path)
        for path in absent if len(absent) <= _MOST_ABSENT else ():
            is_file = os.path.splitext(path)[1] and os.path.isdir(os.path.dirname(path) or ".")
            if is_file and _has_folder(path):
                self.log.read(path)
            elif is_file or self._reader:
                self.log.add(absent_name(path))


def _has_folder(path: str) -> bool:
    """Whether it starts with a folder that exists, and so is no password or address."""
    folder = os.path.dirname(path)
    return bool(folder.strip("./")) and os.path.isdir(folder)


def _watched_items(step: Any, items: Iterator[Any]) -> Iterator[Any]:
    end = object()
    take = partial(next, items, end)
    while True:
        current = observer.get()
        item = current.watch(step, take) if isinstance(current, Recorder) else take()
        if item is end:
            return
        yield item


@cache
def _is_housekeeping(module: Any, function: str) -> bool:
    in_module = any(f"{module}.".startswith(f"{each}.") for each in _HOUSEKEEPING)
    return in_module or function == "_Cached.__call__"  # A filesystem reads its credentials.


def title_of(step: Any) -> str:
    """A step's name, and for one that has none, where it is defined."""
    *_, function = wrappers(step)
    if step.__name__ != "<lambda>" or not (code := getattr(function, "__code__", None)):
        return step.__name__
    return f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
