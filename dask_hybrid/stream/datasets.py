"""What makes a map-style Dataset give the samples that it gives under PyTorch's ``DataLoader``.

A worker gets a copy in each epoch. The user's modules travel with it as a script does, so that it
sees their present settings, and so do the options that the user has set on libraries. What no copy
can stand for keeps the Dataset in the calling thread. A cluster gets no more than the Dataset names
of what may be a secret.
"""

from __future__ import annotations

import io
import linecache
import mmap
import os
import pickle
import pickletools
import re
import stat
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from importlib import import_module
from inspect import signature
from operator import itemgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np

from dask_hybrid.core.hashing import describe_error, distributions, kind_of
from dask_hybrid.core.hashing.code import analyse
from dask_hybrid.devices.libraries import is_instance

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_MEMOIZED = type(lru_cache(len))
_ASSIGNMENT = re.compile(r"\b(\w+)\.(?!__)(\w+) *[-+*|]?=(?!=)")
# Code that makes a file descriptor, or that uses one, has one of these names.
_MAKES_DESCRIPTOR = {"O_RDONLY", "O_RDWR", "mkstemp", "dup"}
_OF_DESCRIPTORS = _MAKES_DESCRIPTOR | {"fdopen", "closefd", "lseek", "pread", "preadv", "mmap"}
# These use `hash` and `id` harmlessly. The last is in every dataclass.
_BOOKKEEPING = re.compile("__hash__|__repr__|__deepcopy__|recursive_repr")
_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_PLAIN_TYPES = (bool, int, float, type(None))
_SHORTEST_SECRET = 8  # characters; shorter values turn up in other text by chance
_registering = threading.Lock()


class Reach(IntEnum):
    """How far from the training loop a Dataset may run."""

    CALLING_THREAD = 0
    MACHINE = 1
    ANYWHERE = 2


class DatasetCopy(NamedTuple):
    """A Dataset's lookup, pickled. Its arrays are `buffers`, which are not copied until sent."""

    reach: Reach
    reason: str
    pickled: bytes = b""
    buffers: tuple[pickle.PickleBuffer, ...] = ()
    modules: tuple[str, ...] = ()  # the user's, whose code it holds
    options: tuple[tuple[Any, ...], ...] = ()  # see `_library_options`


#: By the `id` of each lookup.
Copies = dict[int, DatasetCopy]


def lookup_of(dataset: Any) -> Callable[[int], Any]:
    """``dataset.__getitem__``, or a stand-in if it has only ``__getitems__``."""
    inner = _behind_subsets(dataset)
    own = getattr(type(inner), "__getitem__", None)
    base = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)  # Its own only raises.
    is_missing = own is None or own is getattr(base, "__getitem__", None)
    if is_missing and getattr(inner, "__getitems__", None):
        return MethodType(_look_up_one, dataset)
    return dataset.__getitem__


def has_batched_lookup(dataset: Any) -> bool:
    is_batched = getattr(_behind_subsets(dataset), "__getitems__", None)
    return bool(is_batched and getattr(dataset, "__getitems__", None))


def batched_lookup_of(lookup: Any) -> Callable[[list[int]], list[Any]]:
    return partial(_look_up_many, lookup.__self__)


def _behind_subsets(dataset: Any) -> Any:
    """A ``Subset`` has both kinds of lookup, whichever its Dataset has."""
    while type(dataset) is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        dataset = dataset.dataset
    return dataset


def _look_up_one(dataset: Any, index: int) -> Any:
    return _look_up_many(dataset, [index])[0]


def _look_up_many(dataset: Any, indices: list[int]) -> list[Any]:
    count, samples = len(indices), dataset.__getitems__(indices)
    if isinstance(samples, Mapping) or not isinstance(samples, Sized) or len(samples) != count:
        raise TypeError(
            "__getitems__ must return a list with one sample for each index, not a finished "
            "batch. To use __getitem__ instead, set __getitems__ = None in the class."
        )
    return list(samples)  # type: ignore[call-overload]


def copies_of(lookups: Iterable[Callable[[int], Any]], *, for_cluster: bool) -> Copies:
    # Text may be a secret, as in ``openai.api_key = os.environ["KEY"]``.
    options = tuple(_library_options(_PLAIN_TYPES if for_cluster else (*_PLAIN_TYPES, str)))
    return {id(each): _copy_of(each, for_cluster)._replace(options=options) for each in lookups}


def _copy_of(lookup: Callable[[int], Any], for_cluster: bool) -> DatasetCopy:
    pickler = _DatasetPickler(file := io.BytesIO())
    try:
        pickler.dump(lookup)
        if for_cluster and (withheld := pickler.from_environment - pickler.named):
            pickler = _DatasetPickler(file := io.BytesIO(), withheld)
            pickler.dump(lookup)
    except Exception as error:
        return DatasetCopy(Reach.CALLING_THREAD, f"it cannot be copied ({describe_error(error)})")
    if pickler.named & _OF_DESCRIPTORS and _holds_descriptor(file.getvalue()):
        return DatasetCopy(Reach.CALLING_THREAD, "it may hold a file descriptor")
    reach = Reach.MACHINE if pickler.why_here else Reach.ANYWHERE, pickler.why_here
    return DatasetCopy(*reach, file.getvalue(), tuple(pickler.buffers), tuple(pickler.modules))


def _holds_descriptor(pickled: bytes) -> bool:
    """Whether a number in it is that of an open file. In a worker it would mean another file."""
    for number in {each for _, each, _ in pickletools.genops(pickled) if type(each) is int}:
        with suppress(OSError, OverflowError):
            if number > 2 and stat.S_ISREG(os.fstat(number).st_mode):
                return True
    return False


def dump_with(copies: Copies, stage: Any, file: IO[bytes]) -> None:
    """Pickle `stage`, with the copy in place of a Dataset's lookup."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if copy := copies.get(id(value)):
                return _restored, (copy,)
            return super().reducer_override(value)

    Pickler(file, protocol=5).dump(stage)


def _restored(copy: DatasetCopy) -> Any:
    # Importing them may register a codec or set an option. A cluster's worker may lack them.
    for name in copy.modules:
        with suppress(Exception, SystemExit):
            import_module(name)
    lookup = pickle.loads(copy.pickled, buffers=copy.buffers)
    for function, *arguments in copy.options:
        function(*arguments)
    return lookup


def _library_options(types: tuple[type, ...]) -> Iterator[tuple[Any, ...]]:
    """The calls that set a worker's libraries as the user has set this process's.

    A library's globals also hold its own state, so only those count that the user's source assigns
    to, as in ``ImageFile.LOAD_TRUNCATED_IMAGES = True``.
    """
    libraries, assigned = defaultdict(list), set()
    for name, module in sys.modules.copy().items():
        if type(module) is not ModuleType:  # A look at a lazy one would load it.
            continue
        names = vars(module)
        if name == "__main__" or _is_users(module):
            cells = names["In"] if type(names.get("In")) is list else []  # of a notebook
            lines = [*linecache.getlines(names.get("__file__") or ""), *map(str, cells)]
            for owner, option in _ASSIGNMENT.findall("\n".join(lines)):
                known = names.get(owner)  # It may have been imported under another name.
                owner = known.__name__ if type(known) is ModuleType else owner
                assigned.add((owner.rpartition(".")[2], option))
        elif name.partition(".")[0] not in sys.stdlib_module_names:
            libraries[name.rpartition(".")[2]].append((name, names))
    for owner, option in assigned:
        for name, names in libraries[owner]:
            if type(names.get(option, ...)) in types:
                yield _set_option, name, option, names[option]
    if torch := sys.modules.get("torch"):
        yield _set_default_dtype, str(torch.get_default_dtype()).removeprefix("torch.")


def _set_option(module: str, option: str, value: Any) -> None:
    with suppress(ImportError):  # Then the Dataset cannot be using it.
        setattr(import_module(module), option, value)


def _set_default_dtype(name: str) -> None:
    if name != "float32" or "torch" in sys.modules:  # It takes seconds to import.
        torch = import_module("torch")
        torch.set_default_dtype(getattr(torch, name))


def is_written_by_user(definition: Any) -> bool:
    """A worker may have a class or a function without its module."""
    name = definition.__module__
    return name == "__main__" or name not in sys.modules or _is_users(sys.modules[name])


def _is_users(module: Any) -> bool:
    path = str(getattr(module, "__dict__", {}).get("__file__"))
    # The look at the path only spares `is_local` from reading a library's list of files.
    is_source = path.endswith(".py") and "site-packages" not in path
    return is_source and distributions.is_local(module.__name__)


class _DatasetPickler(cloudpickle.Pickler):
    """It leaves out the globals that are `withheld`, of the modules that it sends whole.

    Attributes
    ----------
    why_here
        Why only the stream's own processes may load it, if that is so.
    from_environment
        The globals of those modules whose text has the value of an environment variable in it.
    named
        The names and strings in the code that it has pickled.
    """

    def __init__(self, file: IO[bytes], withheld: Container[str] = ()) -> None:
        self.why_here = ""
        self.from_environment: set[str] = set()
        self.named: set[Any] = set()
        self._withheld = withheld
        self.modules: list[str] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self._registered: list[ModuleType] = []
        super().__init__(file, protocol=5, buffer_callback=self.buffers.append)

    def dump(self, value: Any) -> None:
        with _registering:
            try:
                super().dump(value)
            finally:
                while self._registered:
                    cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | _MEMOIZED):
            return self._definition(value)
        if isinstance(value, ModuleType) and _is_users(value):
            self._send_whole(value)
            return self._without_secrets(value)
        if isinstance(value, CodeType):
            self.named.update(value.co_names, value.co_consts)
            keywords = (each for each in value.co_consts if type(each) is tuple)
            self.named.update(*map(_OF_DESCRIPTORS.intersection, keywords))
            if names := _builtins_of_this_process(value):
                raise TypeError(
                    f"{value.co_qualname} uses {min(names)}(), which differs between processes"
                )
        elif value is os.environ:  # The worker has its own.
            return getattr, (os, "environ")
        elif type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        elif _is_bound_to_process(value):
            raise TypeError(f"it holds a {kind_of(value)}")
        elif _cleans_up(type(value)):
            raise TypeError(f"a copy of its {kind_of(value)} would run __del__ too")
        elif isinstance(value, np.ndarray) and (mapped := _map_behind(value)) is not None:
            self.why_here = "it holds a memory map"
            start = mapped.offset + value.ctypes.data - mapped.ctypes.data
            mode = "r" if mapped.mode == "r" else "r+"
            layout = value.shape, value.dtype, start, value.strides
            return _map_again, (mapped.filename, mode, isinstance(value, np.memmap), layout)
        elif is_instance(value, "torch", "Tensor") and type(value).__name__ == "Tensor":
            # A tensor's own pickle copies all of the storage of which it is a view.
            with suppress(TypeError, RuntimeError):
                return sys.modules["torch"].from_numpy, (value.numpy(),)
        return super().reducer_override(value)

    def _definition(self, value: Any) -> Any:
        """A worker's own import of the user's modules lacks their present settings."""
        self._send_whole(sys.modules.get(value.__module__))
        if isinstance(value, _MEMOIZED) and is_written_by_user(value):
            # The one result of a function without parameters may have been changed since.
            is_kept = value.cache_info().currsize and not signature(value).parameters
            function = partial(itemgetter(0), [value()]) if is_kept else value.__wrapped__
            return _memoized, (function, value.cache_parameters())
        if isinstance(value, FunctionType):  # A decorator's wrapper has another module's globals.
            self._send_whole(sys.modules.get(value.__globals__.get("__name__", "")))
        reduced = super().reducer_override(value)
        is_copied = isinstance(value, FunctionType) and reduced is not NotImplemented
        if is_copied and (modules := _imported_by(value)):
            self.why_here = f"{value.__qualname__} imports {min(modules)} when it is called"
            return *reduced[:2], (modules, reduced[5], reduced[2]), None, None, _with_modules
        return reduced

    def _without_secrets(self, module: Any) -> Any:
        secrets = [each for each in os.environ.values() if len(each) >= _SHORTEST_SECRET]
        state = {key: each for key, each in vars(module).items() if key != "__builtins__"}
        for key, value in state.items():
            if type(value) is str and key[:2] != "__" and any(each in value for each in secrets):
                self.from_environment.add(key)
        kept = {key: each for key, each in state.items() if key not in self._withheld}
        return itemgetter(0), ([self._globals_of(module).module],), kept

    def _globals_of(self, module: Any) -> _Globals:
        return self.globals_ref.setdefault(id(vars(module)), _Globals(_EmptyModule(vars(module))))

    def _send_whole(self, module: Any) -> None:
        if not _is_users(module):
            return
        self._globals_of(module)
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)
            # One that is still being imported is the program itself, which must not run again.
            if module.__spec__ and not getattr(module.__spec__, "_initializing", False):
                self.modules += {module.__name__} - {"__main__", "__mp_main__"}


@dataclass
class _EmptyModule:
    """Stands for the copy of a module, before its globals arrive."""

    original: dict[str, Any]

    def __reduce__(self) -> Any:
        known = {"__package__", "__path__", "__file__"} & self.original.keys()
        return ModuleType, (self.original["__name__"],), {key: self.original[key] for key in known}


@dataclass
class _Globals:
    """Of its functions. In a dict of cloudpickle's, the module would not see what they assign."""

    module: _EmptyModule

    def __reduce__(self) -> Any:
        return vars, (self.module,)


def _memoized(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _imported_by(function: FunctionType) -> dict[str, ModuleType]:
    """The user's loaded modules that its own ``import`` statements name."""
    modules, package = {}, function.__globals__.get("__package__")
    for each in analyse(function.__code__).imports:
        with suppress(ImportError):
            name = each.absolute(package)
            module = sys.modules.get(".".join((name, *each.path))) or sys.modules.get(name)
            if module and _is_users(module):
                modules[module.__name__] = module
    return modules


def _with_modules(function: FunctionType, given: tuple[dict[str, ModuleType], Any, Any]) -> None:
    modules, set_state, state = given
    set_state(function, state)
    sys.modules.update(modules)
    for name, module in modules.items():
        package, _, member = name.rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], member, module)


def _is_bound_to_process(value: Any) -> bool:
    """Pickling would make a copy of these, which is not the same."""
    if is_instance(value, "torch", "Tensor"):
        return not value.is_cpu or value.is_shared()
    if isinstance(value, threading.Condition):  # of a queue or an event that a thread serves
        return True
    is_file = isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO)
    return is_file and value is not sys.stdout and value is not sys.stderr


def _builtins_of_this_process(code: CodeType) -> set[str]:
    """Those that it uses. ``hash(word) % size`` would be another number in each worker."""
    names = set() if _BOOKKEEPING.search(code.co_qualname) else {"hash", "id"} & {*code.co_names}
    return {name for name in names if (name,) in analyse(code).globals}


def _cleans_up(cls: type) -> bool:
    """Whether its end may delete the original's files. A library that pickles it knows better."""
    if not isinstance(finalizer := getattr(cls, "__del__", None), FunctionType):
        return False
    pickles = any(getattr(cls, name, None) is not vars(object).get(name) for name in _PICKLING)
    return not pickles or distributions.is_local(finalizer.__module__)


def _map_behind(array: np.ndarray) -> np.memmap[Any, Any] | None:
    """The memory map of which it is a view. It raises for one that no other process can open."""
    owner: Any = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        if type(base) is mmap.mmap:  # A subclass may be behind a stream's own batch.
            if getattr(owner, "mode", "c") == "c" or not os.path.exists(owner.filename or ""):
                raise TypeError("it holds a private memory map")
            return owner
        owner = base
    return None


def _map_again(path: str, mode: Any, is_memmap: bool, layout: tuple[Any, ...]) -> Any:
    shape, dtype, start, strides = layout
    whole = np.memmap(path, mode=mode)
    array = np.ndarray(shape, dtype, whole, start, strides)
    if is_memmap:
        (array := array.view(np.memmap)).__array_finalize__(whole)  # for its `filename` and `flush`
    return array
