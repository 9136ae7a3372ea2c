"""One recording: it watches each call of a step, and takes the events that the hooks send.

The cache and the profiler start one with `hooks.recorded`. `Loaders` adds what earlier ones read
for code that keeps what it has loaded.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import islice
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from dask_hybrid.core.display import abridged
from dask_hybrid.core.hashing import UnhashableError, describe_error, redact
from dask_hybrid.core.hashing.hasher import Mentions, Reach, strings_in
from dask_hybrid.core.hashing.objects import settings_digest
from dask_hybrid.functions.observing import Observer, loaded_unobserved, observer
from dask_hybrid.functions.step import wrappers
from dask_hybrid.optimizer.resultcache import filesystems, reach
from dask_hybrid.optimizer.resultcache.fingerprints import rule_for
from dask_hybrid.optimizer.resultcache.input_versions import (
    COMMAND_LINE,
    ENVIRONMENT,
    LISTING,
    PATH,
    SPECIAL,
    TREES,
    VARIABLE,
    WORKING_DIRECTORY,
    InputSource,
    NoVersionError,
    Record,
    Versions,
    absent_name,
    concurrently,
    current_version,
    is_in_cache,
)

#: The records of the loaders that a read belongs to as well.
Shared = Sequence[Record]

LEAVES_FILE = "writes a file, which a hit would not do; return the data instead"
# What happens under these is about code, a log or the machine, and is no input.
_HOUSEKEEPING = (
    *("importlib._bootstrap", "importlib._bootstrap_external", "importlib.metadata"),
    *("importlib_metadata", "linecache", "inspect", "platform", "ctypes.util", "threadpoolctl"),
    *("logging", "loguru._handler", "loguru._file_sink", "loguru._better_exceptions"),
    *("numba.core", "cupy.cuda"),
    *("dask_hybrid.core.config", "dask_hybrid.devices.current", "dask_hybrid.filecache"),
    "dask_hybrid.core.storage",
)
_MACHINE = re.compile(r"/(proc|sys)/|/dev/(null|zero|tty|std|pts/|nvidia|dri/)")
_BARE_NAME = re.compile(r"[\w-]{1,64}")  # It could be a file without a suffix, and is no sentence.
_HELD = "a generator that it holds or was given"
_MOST_ABSENT = 64  # named files that do not exist; more are not paths but text
_MOST_SOURCES = 1024  # Beyond that a loader keeps samples, and every entry would list them all.


@contextmanager
def observed_by(recording: Recorder | None) -> Iterator[None]:
    """Have the events of this context go to `recording`. With None, nobody gets them."""
    token = observer.set(recording)
    try:
        yield
    finally:
        observer.reset(token)


class Recorder(Observer):
    """The recording of one computation, which runs in the thread that made this.

    Attributes
    ----------
    obstacle
        What the code's text shows that rules out storing its results.
    doubt
        What it was seen to do that does so, or why it may be random. Another call may not do it.
    knows_all_code
        Its mentions cover the code of all its objects, as none was made by another computation.
    """

    def __init__(
        self, mentions: Mentions, root: FrameType, declared: Sequence[str] | None, step: Any = None
    ) -> None:
        self.record, self.loaders, self.is_open = Record(), Loaders(mentions), True
        self.obstacle: str | None = None
        self.doubt: str | None = None
        self.knows_all_code = False
        self._subject = step
        self._mentions, self._root, self._declared = mentions, root, declared
        self._thread, self._older_threads = threading.get_ident(), set(threading.enumerate())
        self._uses_threads = reach.uses_threads(mentions.reach)
        self._undeclared = Reach() if declared else mentions.undeclared
        self._has_inputs = bool(declared)  # whether any ``inputs=`` gave a name
        self._reader = reach.hidden_reader(mentions.reach)
        self._given: set[str] = set()  # the strings that such a reader may have got
        self._written: dict[str, bool] = {}  # by absolute path, whether all of it is new
        self._descriptions: dict[int, tuple[Any, str]] = {}  # of filesystems
        self._step: Any = None  # the outermost that is running
        self._loading: list[Record] = []  # those of the setups that are running
        #: While a step runs, for each generator: how to get its state, and what that was.
        self._watched: dict[Any, tuple[Callable[[], Any], Any]] = {}
        self._memo_misses = 0  # at that time

    @cached_property
    def _generators(self) -> reach.Generators:
        return reach.global_generators(self._mentions.reach)

    def start(self) -> None:
        """Record what the code, the constants and the data show."""
        mentions = self._mentions
        # A collection's inputs=[] cannot stand for arguments, since only a step's are seen.
        if what := reach.obstacle(mentions.reach, self._undeclared, unknown=self._declared is None):
            self.obstacle = self.refuse(what)
        if name := reach.global_in_expression(mentions):
            self.obstacle = self.refuse(f"names the global {name} only in a string; pass its value")
        if reach.source_of_chance(mentions.reach):
            self.note_chance()
        strings = mentions.strings | reach.implied_paths(mentions)
        self._name_files(strings.union(strings_in(mentions.collections if self._reader else ())))
        for kind, places in ((PATH, mentions.handles), (TREES, mentions.folders)):
            for filesystem, path in places:
                self.read_on(filesystem, [path], kind)
        variables = reach.variables_behind(mentions.reach)
        variables.update("HOME" for text in strings if text.startswith("~/"))
        for name in variables.union(*mentions.environment):
            self.add(InputSource(VARIABLE if name else ENVIRONMENT, name))
        if reach.uses_working_directory(mentions.reach) or any(s[:3] == "../" for s in strings):
            self.add(InputSource(WORKING_DIRECTORY, ""))
        if mentions.reach.names & {"argv", "parse_args", "parse_known_args"}:
            self.add(InputSource(COMMAND_LINE, ""))
        self.loaders.acquire(dict(self.record.versions))

    def finish(self) -> None:
        self.is_open = False
        if path := next(filter(os.path.lexists, list(self._written)), None):
            self.refuse(f"{LEAVES_FILE}, such as {path}")
        if self._reader and self._mentions.functions and not self._has_inputs:
            # These do not count by being named, so inputs=[] is not enough.
            tables = reach.local_paths(strings_in(self._mentions.tables))
            folders = filter(os.path.isdir, reach.local_paths(self._given))
            places = (*filter(reach.is_url, self._given), *folders)
            if place := min(places, default=None) or next(filter(os.path.isfile, tables), None):
                self.refuse(
                    f"reaches {self._reader} and names a folder, a URL or a table of files; list"
                    f" those that it reads in inputs=, such as {redact(place)}"
                )
        self.loaders.add_to(self.record)

    def safely(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` unrecorded. If it fails, the result is not stored, and that is all."""
        try:
            with observed_by(None):
                return function(*args)
        except (NoVersionError, UnhashableError) as error:
            self.record.refuse(str(error))
        except Exception as error:
            self.record.refuse(f"what it read could not be recorded ({describe_error(error)})")

    def refuse(self, what: str, shared: Shared = ()) -> str:
        """Store nothing that comes of the running code, which does `what`."""
        reason = self.doubt = f"{self._title()} {what}"
        for record in (self.record, *shared):
            record.refuse(reason)
        return reason

    def _title(self) -> str:
        """The running step, or else the user's functions."""
        if (step := self._step or self._subject) is None:
            names = sorted({name.rpartition(">.")[2] for name, _ in self._mentions.functions})
            return f"the code of {abridged(names, 4)}" if names else "a function"
        *_, function = wrappers(step)
        if step.__name__ == "<lambda>" and (code := getattr(function, "__code__", None)):
            return f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        return step.__name__

    # Whose event it is

    def may_use(self, thread: threading.Thread | None, *, is_read: bool) -> bool:
        """Whether an event in another thread counts. Needless reads cost less than refusals do."""
        is_asyncios = thread is not None and thread.name.startswith("asyncio_")
        if is_asyncios and "run_in_executor" not in self._mentions.reach.names:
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

    @contextmanager
    def loading(self, holder: Any) -> Iterator[None]:
        if not self.is_open:  # This thread has outlived it.
            loaded_unobserved.add(holder)
        is_watching = self._watched and not self._loading and threading.get_ident() == self._thread
        if is_watching:
            self._check_generators()
        state = state_of(holder)
        self._loading.append(state.record)
        try:
            yield
        finally:
            self._loading.pop()
            if is_watching:  # Building a model draws its first weights.
                self._start_watching({name: state for name, (state, _) in self._watched.items()})
            # It may have been emptied meanwhile, and will hold this value all the same.
            state_of(holder).record.absorb(replace(state.record, refusal=None))

    # Reads and writes

    def add(self, source: InputSource, shared: Shared = ()) -> str | None:
        """Record the version that `source` has now, unless it has been read before."""
        versions = self.record.versions
        if source not in versions:
            versions[source] = current_version(source)
        for record in shared:
            record.versions[source] = versions[source]
        return versions[source]

    def read(self, path: str, kind: str = PATH, shared: Shared = ()) -> None:
        """Record a local file, folder or glob. What the computation made itself is no input."""
        absolute, is_named = os.path.abspath(path), path in self._mentions.strings
        if _MACHINE.match(f"{absolute}/"):  # Libraries look at these to learn about the machine.
            is_special = is_named and absolute != os.devnull
        elif is_in_cache(absolute) or self._is_own(absolute):
            return
        else:
            is_special = self.add(InputSource(kind, path), shared) == SPECIAL
            # A library may have made a relative name absolute.
            if not is_named and path.startswith(os.path.join(os.getcwd(), "")):
                self.add(InputSource(WORKING_DIRECTORY, ""), shared)
        if is_special and kind != LISTING:
            raise NoVersionError(
                f"{path} is a device, pipe or kernel file, which has no version; read it outside"
                " and pass the value"
            )

    def read_on(
        self, filesystem: Any, paths: Sequence[str], kind: str, shared: Shared = ()
    ) -> None:
        """Record paths on a filesystem that `filesystems.underlying` gave."""
        if filesystem is None:
            for path in paths:
                self.read(path, kind, shared)
            return
        sources = [self._source(filesystem, path, kind) for path in paths]
        concurrently(lambda source: self.add(source, shared), sources)

    def _source(self, filesystem: Any, path: str, kind: str) -> InputSource:
        if filesystem is None:
            return InputSource(kind, path)
        if id(filesystem) not in self._descriptions:
            self._descriptions[id(filesystem)] = filesystem, filesystems.describe(filesystem)
        description = self._descriptions[id(filesystem)][1]
        return InputSource(kind, filesystems.conceal_url(path), description)

    def read_input(self, name: str) -> None:
        """Record a path, a glob or a URL that ``inputs=`` gave."""
        filesystem, path = reach.locate(os.path.expanduser(name), self._mentions)
        is_file = filesystem is None and os.path.isfile(path)
        is_web_file = name.rpartition("::")[2].startswith("http") and "*" not in name
        source = self._source(filesystem, path, PATH if is_file or is_web_file else TREES)
        self.read_on(filesystem, [path], source.kind)
        self._has_inputs = True
        # A misspelt name would vouch for a native reader, whose files would then go unwatched.
        if self.record.versions.get(source, "") is None:
            self.record.refuse(
                "inputs= names what does not exist (correct it, or list its folder), such as"
                f" {source.label}"
            )

    def read_unseen(self, shared: Shared) -> None:
        """A thread that may be working for it uses fsspec, and is left undisturbed."""
        if self._undeclared.names or not self._has_inputs:
            for record in (self.record, *shared):
                record.refuse(
                    f"another thread used fsspec while {self._title()} ran; if that read for it,"
                    " list the files in inputs=, or read them all with one fs.cat(paths)"
                )

    def wrote(self, path: str, *, anew: bool) -> None:
        absolute = os.path.abspath(path)
        if not (_MACHINE.match(absolute) or is_in_cache(absolute)):
            self._written.setdefault(absolute, anew)

    def _is_own(self, absolute: str) -> bool:
        while self._written and absolute.strip("/"):
            if self._written.get(absolute):
                return True
            absolute = os.path.dirname(absolute)
        return False

    def _name_files(self, strings: Iterable[str], words: Iterable[str] = ()) -> None:
        """Record those of `strings` that are files, or may become one. `words` can be any name."""
        paths = {*reach.local_paths(strings), *filter(os.path.isfile, words)}
        if self._reader:
            self._given.update(strings, (f"./{word}" for word in words if word.isalnum()))
            paths.update(filter(_BARE_NAME.fullmatch, words))
        absent = []
        for path in paths:
            folder = os.path.dirname(path)
            has_folder = os.path.isdir(folder or ".")
            may_count = self._reader or (has_folder and os.path.splitext(path)[1])
            if os.path.isfile(path):
                self.read(path)
            elif may_count and not os.path.lexists(path):
                # One that starts with a folder which exists is no password or address.
                absent.append((path, has_folder and bool(folder.strip("./"))))
        for path, is_path in absent:
            if is_path and (self._reader or len(absent) <= _MOST_ABSENT):
                self.read(path)
            elif len(absent) <= _MOST_ABSENT:
                self.add(absent_name(path))

    # Calls of steps

    def call_step(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = partial(step.__wrapped__, *args, **kwargs)
        if not self.is_open:
            return call()
        generators = self.safely(self.note_arguments, step, args, kwargs) or {}
        result = self._watch(step, call, generators)
        if isinstance(result, Iterator) and type(result).__module__ in ("builtins", "itertools"):
            return self._watched_items(step, result, generators)  # Its work has yet to be done.
        return result

    def _watched_items(
        self, step: Any, items: Iterator[Any], generators: reach.Generators
    ) -> Iterator[Any]:
        end = object()
        while True:
            current = observer.get()  # A later recording may be the one that takes them.
            watcher = current if isinstance(current, Recorder) else self
            if watcher._step is not None and threading.get_ident() == watcher._thread:
                for key in generators.keys() - watcher._watched.keys():
                    watcher._watched[key] = generators[key], generators[key]()
            if (item := watcher._watch(step, partial(next, items, end), generators)) is end:
                return
            yield item

    def _watch(self, step: Any, call: Callable[[], Any], generators: reach.Generators) -> Any:
        """Make `call`, which does the work of `step`, and see whether a generator moves."""
        if not self.is_open or self._step is not None or threading.get_ident() != self._thread:
            return call()
        self._step = step
        self._start_watching(generators)
        try:
            result = call()
            self._check_generators()
        except StopIteration as stop:  # A bag would take it for the partition's end.
            raise RuntimeError(f"The step {step.__name__} raised StopIteration.") from stop
        finally:
            self._step, self._watched = None, {}
        return result

    def _start_watching(self, generators: reach.Generators) -> None:
        self._watched = {name: (state, state()) for name, state in generators.items()}
        self._memo_misses = self.loaders.misses

    def _check_generators(self) -> None:
        for key in [key for key, (state, old) in self._watched.items() if state() != old]:
            name = key if isinstance(key, str) else _HELD
            if name == _HELD or self.loaders.misses == self._memo_misses:
                self.note_draw(name)
            else:  # It may only have built a model, so later calls are judged afresh.
                self.record.refuse(
                    f"{self._title()} or the cached function that it called drew from {name};"
                    " declare it random=True, or build the model in dh.hybrid's setup="
                )

    def note_draw(self, generator: str) -> None:
        if self._step is not None and not self.record.refusal and self.loaders_running() == []:
            advice = "declare it random=True" + (", and use dh.rng()" * (generator != "dh.rng()"))
            self.refuse(f"draws from {generator}, so it is treated as random; {advice}")

    def note_chance(self) -> None:
        if not self.doubt and self.loaders_running() == []:
            why = "makes a generator that may have no seed; if it has, say cache=True"
            self.doubt = f"{self._title()} {why}"

    def holds(self, function: Any) -> bool:
        return any(each is function for each in self._mentions.reach.callables)

    def note_arguments(self, step: Any, args: Any, kwargs: dict[str, Any]) -> reach.Generators:
        """Record the files of one call, and return the generators that it may draw from."""
        before, values = len(self.record.versions), (*args, *kwargs.values())
        found = reach.Arguments(is_thorough=bool(self._reader))
        found.walk(values)
        self._name_files(found.strings, words=[each for each in values if isinstance(each, str)])
        for name in () if step.inputs is None else self._inputs_of(step, args, kwargs):
            self.read_input(name)
        if len(self.record.versions) > before:
            self.loaders.check_named(dict(islice(self.record.versions.items(), before, None)))
        held = (*self._mentions.generators, *found.generators)
        own = {each: partial(reach.state_of_generator, each) for each in held}
        is_unknown = found.has_code and not self.knows_all_code
        return own | (reach.GLOBAL_GENERATORS if is_unknown else self._generators)

    def _inputs_of(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        try:
            with observed_by(self):  # It may read a manifest.
                return reach.declared_inputs(step.inputs, args, kwargs)
        except Exception as error:
            raise NoVersionError(
                f"inputs= of {step.__name__} must give paths, globs or URLs, such as for this"
                f" call, where it failed with {describe_error(error)}"
            ) from None


@cache
def _is_housekeeping(module: Any, function: str) -> bool:
    in_module = any(f"{module}.".startswith(f"{each}.") for each in _HOUSEKEEPING)
    return in_module or function == "_Cached.__call__"  # A filesystem reads its credentials.


@dataclass(eq=False)
class Loaded:
    """What is known of the values that one loader holds, since it was last emptied."""

    record: Record = field(default_factory=Record)
    #: The named files of the tasks that used it. It may have read any of them natively.
    named: Versions = field(default_factory=dict)
    settings: bytes | None = None  # the digest of its code and constants
    misses: int = 0  # of an `lru_cache`, when the last recording ended
    users: int = 0


_lock = threading.RLock()
_held: WeakKeyDictionary[Any, Loaded] = WeakKeyDictionary()  # by memo, or by a setup's shelf
_lazy: dict[CodeType, Loaded] = {}


def state_of(holder: Any) -> Loaded:
    with _lock:
        return _held.setdefault(holder, Loaded())


class Loaders:
    """The code that one recording can reach, and that loads something once and keeps it.

    That is a ``setup``, an ``lru_cache`` or a lazy global. A later task uses what it loaded without
    reading anything. So each has a record of its own, which joins that of every task that can reach
    it. If that record is out of date, it is made to load again.
    """

    def __init__(self, mentions: Mentions) -> None:
        self._memos = list(dict.fromkeys(mentions.memos))
        self._setups = list(dict.fromkeys(mentions.setups))
        self._assigned: set[str] = set().union(*mentions.assigned)
        self._lazy = {code: _lazy.setdefault(code, Loaded()) for code in mentions.lazy_loaders}
        self._used: dict[Any, Loaded] = {}
        self._drops: dict[Any, Callable[[], Any]] = {}
        #: By the id of the code that loads: whatever is read under it belongs to that loader.
        self.by_code: dict[int, Loaded] = {
            id(code): self._lazy[code] for code in mentions.lazy_loaders
        }

    @property
    def misses(self) -> int:
        """A number that grows whenever a memo loads."""
        return sum(memo.cache_info().misses for memo in self._memos)

    def acquire(self, named: Versions) -> None:
        """Empty those that are out of date. `named` are the files that the computation names."""
        with _lock:
            for memo in self._memos:
                self._renew(memo, memo.__wrapped__, memo.cache_clear)
            for setup in self._setups:
                self._renew(setup.shelf, setup.load.load(), partial(setup.release, ("cpu", "cuda")))
            self.check_named(named)

    def release(self) -> None:
        with _lock:
            for holder, state in self._used.items():
                state.users -= 1
                state.misses = holder.cache_info().misses if holder in self._memos else 0

    def check_named(self, named: Versions) -> None:
        """Empty those that were used with another version of one of these files."""
        with _lock:
            for holder, state in list(self._used.items()):
                if any(state.named.get(each, now) != now for each, now in named.items()):
                    self._use(holder, self._empty(holder, state.settings))
                self._used[holder].named.update(named)

    def add_to(self, record: Record) -> None:
        """Add their records to a task's."""
        for state in self._used.values():
            record.absorb(state.record)
        for code, state in self._lazy.items():
            if len(state.record.versions) > _MOST_SOURCES or state.record.first_change():
                record.refuse(
                    f"{code.co_qualname} keeps what it loaded from files that are too many or have"
                    " changed since; use functools.cache or dh.hybrid's setup= instead"
                )
            record.absorb(state.record)

    def _renew(self, holder: Any, load: Any, drop: Callable[[], Any]) -> None:
        """`holder` keeps the values that `load` gives, until `drop` is called."""
        self._drops[holder], settings = drop, settings_digest([load], self._assigned, rule_for)
        state = state_of(holder)
        unobserved = holder in loaded_unobserved or (
            holder in self._memos and not state.users and holder.cache_info().misses != state.misses
        )
        too_many = len(state.record.versions) > _MOST_SOURCES
        edited = state.settings not in (None, settings)
        if unobserved or too_many or edited or state.record.first_change():
            state = self._empty(holder, settings)
        state.settings = settings
        self._use(holder, state)

    def _empty(self, holder: Any, settings: bytes | None) -> Loaded:
        # A task that is using the old values would otherwise miss what is loaded from now on.
        state_of(holder).record.refuse("something that it had loaded was loaded again meanwhile")
        loaded_unobserved.discard(holder)
        self._drops[holder]()
        _held[holder] = Loaded(settings=settings)
        return _held[holder]

    def _use(self, holder: Any, state: Loaded) -> None:
        self._used[holder] = state
        state.users += 1
        if holder in self._memos:
            for function in wrappers(holder.__wrapped__):
                if code := getattr(function, "__code__", None):
                    self.by_code[id(code)] = state
