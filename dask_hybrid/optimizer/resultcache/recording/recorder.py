"""One recording: it watches each call of a step, and takes the events that the hooks send."""

from __future__ import annotations

import glob
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import islice
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from dask_hybrid.core.hashing.errors import UnhashableError, describe_error, redact
from dask_hybrid.core.hashing.mentions import Mentions
from dask_hybrid.functions.observing import Observer, loaded_unobserved, observer
from dask_hybrid.functions.step import wrappers
from dask_hybrid.optimizer.resultcache.input_versions import PATH, TREE, InputSource, NoVersionError
from dask_hybrid.optimizer.resultcache.invalidation import Record
from dask_hybrid.optimizer.resultcache.recording import names, native, randomness
from dask_hybrid.optimizer.resultcache.recording.loaders import Loaders, state_of
from dask_hybrid.optimizer.resultcache.recording.reads import ReadLog, bytes_to_read, server_of

# What is read under these is code, a log or a fact about the machine, and no input.
_HOUSEKEEPING = (
    *("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "linecache", "inspect"),
    *("logging", "loguru._handler", "loguru._file_sink", "loguru._better_exceptions"),
    *("dask_hybrid.core.config", "dask_hybrid.devices.current", "dask_hybrid.filecache"),
    "dask_hybrid.core.storage",
)
_MOST_ABSENT = 64  # named files that do not exist; more are not paths but text
_MOST_HANDLES = 64
_DECLARE = "declare what it reads with dh.step(inputs=...)"

_unreachable: set[str] = set()  # servers of URLs that were only named


class Obstacle(NamedTuple):
    """Why nothing may be stored at or after a step."""

    reason: str
    is_certain: bool = True  # False if a library's first call may have caused it


class HiddenReader(NamedTuple):
    """A reader that the code holds directly, so that the hooks do not see its calls."""

    name: str
    tell: Callable[..., None]  # sends the event of a call with these arguments


class Recorder(Observer):
    """The recording of one computation, which runs in the thread that made this.

    Attributes
    ----------
    obstacles
        By step. They are in the record's refusal too.
    overhead
        The seconds that watching the steps, and their imports, have taken.
    """

    def __init__(
        self, mentions: Mentions, upstream: Record, root: FrameType | None, *, remote: bool
    ) -> None:
        self.mentions = mentions
        self.log = ReadLog(lambda: self.strings, remote=remote)
        self.loaders = Loaders(mentions)
        self.obstacles: dict[Any, Obstacle] = {}
        self.overhead = 0.0
        self.is_open = True
        self.hidden_readers: dict[int, HiddenReader] = {}  # by id
        self._accounted: set[int] = set()  # the ids of those whose calls were seen
        self._upstream, self._root, self._thread = upstream, root, threading.get_ident()
        self._step: Any = None  # the outermost that is running
        self._declares_inputs = False  # whether it, or a step that it calls, has ``inputs=``
        self._has_declared_inputs = False  # whether any step had
        self._given: list[str] = []  # the strings in its arguments
        self._words: list[str] = []  # those that are arguments themselves
        self._is_widened = False  # whether the folders and patterns in the code count
        self._is_opaque = False  # whether it uses a library that may read with no sign
        self._has_client = False  # whether it uses one for the web whose requests are not seen
        self._suffixes = names.suffixes_in(mentions)
        self._urls: set[str] = set()  # named, and to be looked up unless they get recorded
        self._fetchable: dict[str, Any] = {}  # those that a step may have read unseen, with it
        self._loading: list[Record] = []  # those of the setups that are running
        self._named_bytes = self._held_bytes = self._loads = 0
        self._counter, self._is_counting = native.ByteCounter(), False
        self._torch = randomness.TorchDraws(partial(self.note_draw, "PyTorch's global generator"))

    @property
    def record(self) -> Record:
        return self.log.record

    @cached_property
    def strings(self) -> set[str]:
        return self.mentions.all_strings() | names.implied_paths(self.mentions)

    def start(self) -> None:
        """Record the files that the code, the constants and the data name."""
        self._named_bytes = self._name_files(self.strings)
        for filesystem, path in self.mentions.handles:
            self.read(filesystem, [path], PATH)
        for filesystem, path in self.mentions.folders:
            self.read(filesystem, [path], TREE)
        self._is_opaque = native.may_read_unseen(self.mentions.libraries)
        self._has_client = native.has_web_client(self.mentions.libraries)

    def count_held_files(self) -> None:
        """Any call may read from a file that was opened before it."""
        records = (self._upstream, *(state.record for state in self.loaders.states))
        held = (s.name for r in records for s in list(r.versions) if s.kind == PATH)
        handles = (path for _, path in self.mentions.handles)
        self._held_bytes = sum(map(bytes_to_read, {*islice(held, _MOST_HANDLES), *handles}))
        if any(source.filesystem for record in records for source in list(record.versions)):
            self.log.explained_bytes = float("inf")

    def finish(self) -> None:
        self.is_open = False
        self._counter.close()
        self._look_up_named({*self._urls, *self._fetchable})
        for url, step in self._fetchable.items():
            if not (
                "::" in url or self.log.has_remote(url) or self.log.has_read_from_server_of(url)
            ):
                self.record.refuse(
                    f"{_title(step)} may read at or under a URL that has no version; {_DECLARE},"
                    f" such as {redact(url)}"
                )
        self.log.add_leftovers()
        unseen = self.hidden_readers.keys() - self._accounted
        for key in () if self._has_declared_inputs else unseen:
            self.record.refuse(
                f"a step holds {self.hidden_readers[key].name} itself, so what it reads is not"
                f" seen; call it through its module or object, or {_DECLARE}"
            )
        self.loaders.add_to(self.record, is_declared=self._has_declared_inputs)
        self.record.absorb(self._upstream)

    def safely(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` unrecorded. If it fails, the result is not stored, and that is all."""
        try:
            return self.unrecorded(function, *args, **kwargs)
        except (NoVersionError, UnhashableError) as error:
            self.record.refuse(str(error))
        except Exception as error:
            self.record.refuse(f"what it read could not be recorded ({describe_error(error)})")

    def unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, and leave what it reads out of the record and the count of bytes."""
        token = observer.set(None)
        is_outermost = token.old_value is self and threading.get_ident() == self._thread
        in_step = self._is_counting and is_outermost
        began, read = perf_counter(), self._counter.total() if in_step else 0
        try:
            return function(*args, **kwargs)
        finally:
            observer.reset(token)
            if in_step:
                self._counter.leave_out(self._counter.total() - read)
                self.overhead += perf_counter() - began

    def loaders_running(self) -> list[Record] | None:
        """The records of the loaders that the event in hand is under; None if it is no input."""
        found, stacks = list(self._loading), [sys._getframe(1)]
        if self.loaders.by_code and threading.get_ident() != self._thread:
            stacks.append(sys._current_frames()[self._thread])  # which is waiting for this one
        for start in stacks:
            frame: FrameType | None = start
            while frame is not None and frame is not self._root:
                code = frame.f_code
                if start is stacks[0] and _is_housekeeping(
                    frame.f_globals.get("__name__"), code.co_name
                ):
                    return None
                if state := self.loaders.by_code.get(id(code)):
                    found.append(state.record)
                frame = frame.f_back
        return found

    def read(
        self, filesystem: Any, paths: Sequence[str], kind: str, shared_with: Sequence[Record] = ()
    ) -> None:
        """Record paths on a filesystem, where None is the local one."""
        if filesystem is not None:
            self.log.remote(filesystem, paths, kind, shared_with)
            return
        for path in paths:
            if kind == PATH:
                self.log.opened(path, shared_with)
            else:
                self.log.add(InputSource(kind, path), shared_with)

    def read_natively(self, reader: str, path: str, shared_with: Sequence[Record]) -> None:
        """A known native reader was given `path`, and may read more than that."""
        if names.is_url(path):
            self.use_network()
            self._look_up_named([path])
            is_explained = self._is_named(path) and self.log.has_remote(path)
        else:
            is_explained = self._is_named(path) or self.log.accounts_for(path)
            is_tree = os.path.isdir(path) or (glob.has_magic(path) and not os.path.exists(path))
            self.read(None, [path], TREE if is_tree else PATH, shared_with)
            if is_tree:
                self.log.explained_bytes = float("inf")
            elif not os.path.exists(path):
                return
        if not is_explained:
            what = f"calls {reader} on a file that no argument or constant names"
            self.note_unseen_read(what, shared_with, example=redact(path))

    def use_network(self) -> None:
        """Something other than fsspec may read any URL that is named."""
        self.log.explained_bytes = float("inf")
        urls = set(filter(names.is_url, (*self.strings, *self._given)))
        self._urls.update(urls)
        self._note_fetchable(urls)

    def note_unseen_read(
        self, what: str, shared_with: Sequence[Record] = (), *, example: str = "", sure: bool = True
    ) -> None:
        if self._step is not None and not self._declares_inputs:
            reason = f"{_title(self._step)} {what}; {_DECLARE}"
            reason += f", such as {example}" if example else ""
            self._note_obstacle(Obstacle(reason, sure))
            for state in self.loaders.states:
                if any(state.record is each for each in shared_with):
                    state.unseen_read = reason

    def note_draw(self, generator: str) -> None:
        step = self._step
        # Building a model draws its first weights.
        if step is not None and step not in self.obstacles and self.loaders_running() == []:
            advice = "declare it random=True" + (", and use dh.rng()" * (generator != "dh.rng()"))
            reason = f"{_title(step)} draws from {generator}, so it is treated as random; {advice}"
            self._note_obstacle(Obstacle(reason))

    def call_step(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = partial(step.__wrapped__, *args, **kwargs)
        if not self.is_open:
            return call()
        if self._step is not None or threading.get_ident() != self._thread:
            self.safely(self._note_arguments, step, args, kwargs)
            self._tell_of_reader(step, args, kwargs)
            return call()
        result = self._watch(step, call, args, kwargs)
        if isinstance(result, Iterator) and type(result).__module__ in ("builtins", "itertools"):
            return _watched_items(step, result)  # Its work has yet to be done.
        return result

    def call_for_item(self, step: Any, call: Callable[[], Any]) -> Any:
        """Watch `call`, which takes an item from the iterator that `step` returned."""
        if self.is_open and self._step is None and threading.get_ident() == self._thread:
            return self._watch(step, call, None, {})
        return call()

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

    def _watch(self, step: Any, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        began = perf_counter()
        self._step, self._given, self._words = step, [], []
        self._declares_inputs = step.inputs is not None
        generators, named_bytes = list(self.mentions.generators), self._named_bytes
        if args is not None and (found := self.safely(self._note_arguments, step, args, kwargs)):
            generators += found[0]
            named_bytes += found[1]
        if args is not None:
            self._tell_of_reader(step, args, kwargs)
        states, loads = randomness.states_of(generators), self._loads + self.loaders.misses
        read, self._is_counting = self._counter.total(), True

        def is_loading() -> bool:
            return self._loads + self.loaders.misses != loads

        try:
            with self._torch.watching(step, is_loading):
                self.overhead += perf_counter() - began
                try:
                    result = call()
                except StopIteration as stop:  # A bag would take it for the partition's end.
                    raise RuntimeError(f"The step {step.__name__} raised StopIteration.") from stop
                ended = perf_counter()
            if randomness.states_of(generators) != states:
                self.note_draw("a generator that it holds or was given")
            read, self._is_counting = self._counter.total() - read, False
            if read:
                self.safely(self._explain, read, named_bytes, began, is_loading())
            else:
                native.is_more_than_noise(_identity(step), began, 0)
        finally:
            self._step, self._is_counting = None, False
        self.overhead += perf_counter() - ended
        return result

    def _note_arguments(
        self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], int]:
        """Record the files of one call; its generators, and the bytes of those files."""
        found = names.Arguments()
        found.walk((*args, *kwargs.values()))
        self._given += found.strings
        before = len(self.record.versions)
        direct = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
        self._words += direct
        named_bytes = self._name_files(found.strings, words=direct)
        urls = [each for each in direct if names.is_url(each)]
        self._look_up_named(url for url in urls if url.startswith("http"))
        self._urls.update(urls)  # The step may yet show which options these need.
        if step.inputs is not None:
            self._declares_inputs = self._has_declared_inputs = True
            self._declare(step, args, kwargs)
        if self._is_opaque:
            self._widen()
        if self._has_client:
            self.use_network()
        if len(self.record.versions) > before and self.loaders.states:
            self.loaders.check_named(dict(islice(self.record.versions.items(), before, None)))
        return found.generators, named_bytes

    def _tell_of_reader(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Where the step is itself a hidden reader, such as ``fs.cat``, its call is seen."""
        for layer in wrappers(step) if self.hidden_readers else ():
            if type(layer) is partial:
                args, kwargs = (*layer.args, *args), layer.keywords | kwargs
            # An asynchronous filesystem's blocking methods wrap its coroutines.
            for function in (layer, getattr(layer, "__wrapped__", None)):
                if reader := self.hidden_readers.get(id(function)):
                    self._accounted.add(id(function))
                    reader.tell(*args, **kwargs)
                    return

    def _declare(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        token = observer.set(self)  # It may read a manifest.
        try:
            declared = names.declared_inputs(step, args, kwargs)
        except Exception as error:
            raise NoVersionError(
                f"inputs= of {_title(step)} must give paths, globs or URLs, such as for this call,"
                f" where it failed with {describe_error(error)}"
            ) from None
        finally:
            observer.reset(token)
        for name in declared:
            filesystem, path = names.locate(os.path.expanduser(name), self.mentions)
            is_file = filesystem is None and os.path.isfile(path)
            is_web_file = name.rpartition("::")[2].startswith("http") and "*" not in name
            self.read(filesystem, [path], PATH if is_file or is_web_file else TREE)

    def _name_files(self, strings: Iterable[str], words: Iterable[str] = ()) -> int:
        """Record those of `strings` that are files, and return the bytes to read them."""
        total = 0
        absent: list[str] = []
        for path in {*names.local_paths(strings), *filter(os.path.isfile, words)}:
            if os.path.isfile(path):
                for each in (path, *filter(os.path.isfile, names.sidecars(path, self._suffixes))):
                    self.log.examined(each)
                    total += bytes_to_read(each)
            elif len(absent) <= _MOST_ABSENT and not os.path.lexists(path):
                absent.append(path)
        for path in absent if len(absent) <= _MOST_ABSENT else ():
            if os.path.splitext(path)[1] and os.path.isdir(os.path.dirname(path) or "."):
                self.log.examined(path)
        return total

    def _is_named(self, path: str) -> bool:
        forms = {path, os.path.join(".", path)}
        return not (forms.isdisjoint(self.strings) and forms.isdisjoint(self._given))

    def _look_up_named(self, urls: Iterable[str]) -> None:
        """A URL that is only named counts if it has a version. It may be mere data."""
        for url in sorted(urls):
            server = server_of(url)
            # Only fsspec reads a chain of filesystems, and its reads are recorded.
            if "::" in server or server in _unreachable or self.log.has_remote(url):
                continue
            try:
                filesystem, path = names.locate(url, self.mentions)
                self.log.named_remote(filesystem, path)
            except Exception as error:  # Making a filesystem can raise anything.
                if "cannot be looked up" in str(error):
                    _unreachable.add(server)

    def _explain(self, read: int, named_bytes: int, began: float, was_loading: bool) -> None:
        """Set the bytes that a call read against the files that could have given them."""
        log = self.log
        unseen = read - self._held_bytes - log.explained_bytes
        log.explained_bytes = max(log.explained_bytes - max(read - self._held_bytes, 0), 0)
        is_sign = native.is_more_than_noise(_identity(self._step), began, unseen)
        loaders = [state.record for state in self.loaders.states] if was_loading else []
        if is_sign and unseen > named_bytes:
            what = "reads from files that Python did not open, and that nothing names"
            self.note_unseen_read(what, loaders, sure=False)
        elif unseen > 0 and not self._declares_inputs:
            self._widen(loaders)
            given = names.local_paths((*self.strings, *self._given) if is_sign else ())
            for stem in {os.path.splitext(path)[0] for path in filter(os.path.isfile, given)}:
                log.add(InputSource(TREE, f"{glob.escape(stem)}.*"), loaders)

    def _widen(self, shared_with: Sequence[Record] = ()) -> None:
        """An unseen reader may be at work, so all that it can reach from the names counts."""
        if self._declares_inputs:
            return
        strings, words = {*self._given}, {*self._words}
        if shared_with or not self._is_widened:
            strings, words = strings | self.strings, words | self.mentions.strings
            self._is_widened = True
        # A web address is more often data, and a library that fetches one is seen to connect.
        self._note_fetchable(s for s in strings if names.is_url(s) and not s.startswith("http"))
        for pattern in names.wider_patterns(strings, words):
            self.log.add(InputSource(TREE, pattern), shared_with)
        for path in filter(os.path.isfile, names.local_paths(strings)):
            for sidecar in names.sidecars(path, self._suffixes):
                self.log.examined(sidecar, shared_with)

    def _note_fetchable(self, urls: Iterable[str]) -> None:
        if self._step is not None and not self._declares_inputs:
            self._fetchable.update(dict.fromkeys(urls, self._step))

    def _note_obstacle(self, obstacle: Obstacle) -> None:
        self.obstacles.setdefault(self._step, obstacle)
        self.record.refuse(obstacle.reason)


def _watched_items(step: Any, items: Iterator[Any]) -> Iterator[Any]:
    end = object()
    take = partial(next, items, end)
    while True:
        current = observer.get()
        item = current.call_for_item(step, take) if isinstance(current, Recorder) else take()
        if item is end:
            return
        yield item


@cache
def _is_housekeeping(module: Any, function: str) -> bool:
    in_module = any(f"{module}.".startswith(f"{each}.") for each in _HOUSEKEEPING)
    return in_module or function == "getproxies_environment"  # It reads every variable.


def _identity(step: Any) -> Any:
    """Equal for the copies of a step that reach a worker."""
    *_, function = wrappers(step)
    return getattr(function, "__code__", step.__name__)


def _title(step: Any) -> str:
    """A step's name, and for one that has none, where it is defined."""
    code = _identity(step)
    if step.__name__ != "<lambda>" or isinstance(code, str):
        return step.__name__
    return f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
