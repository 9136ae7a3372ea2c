"""The files that arguments, constants and code name, and those that ``inputs=`` declares.

They count whether or not Python is seen to read them, since a native reader leaves no trace. A
folder or a URL that is only named does not count, and nor does a table of paths in the code.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import fsspec
import numpy as np

from dask_hybrid.core.graph.walking import SCALARS, TaskWalker, held_by, is_users
from dask_hybrid.core.hashing.hasher import LONGEST_PATH
from dask_hybrid.core.hashing.mentions import Mentions
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.recording.randomness import is_generator

_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]*://[^\s]+$|(?:[a-z]+::)+/")
_PATH_LIKE = re.compile(r"\w.*/|/.*\w|\.[A-Za-z0-9]\w{0,9}$")
_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,9}")
_WORD = re.compile(r"[^\W_]|^\./\.")  # The second is how `Path()` is written here.
_FEW = 64  # items of a container; a longer one may be a table of all the paths
_ARCHIVES = ("zip:", "tar:", "libarchive:")


class Arguments(TaskWalker):
    """The strings, paths and random generators in the arguments of one call.

    `is_thorough` also looks through long containers, whose files only a native reader would hide.
    """

    ignored = SCALARS - {np.ndarray}

    def __init__(self, *, is_thorough: bool) -> None:
        self._is_thorough = is_thorough
        self.strings: list[str] = []
        self.generators: list[Any] = []

    def visit_items(self, items: Iterable[Any], depth: int) -> None:
        is_long = isinstance(items, Sized) and len(items) > _FEW
        if (self._is_thorough or not is_long) and not self.ignored.issuperset(map(type, items)):
            self.walk(items, depth)

    def visit(self, item: Any, depth: int) -> None:
        if isinstance(item, str):
            self.strings.append(item)
        elif isinstance(item, np.ndarray):
            if item.dtype.kind in "OUT" and depth:
                self.visit_items(item.ravel().tolist(), depth - 1)
        elif isinstance(item, os.PathLike) and not hasattr(item, "fs"):
            self.strings.append(os.path.join(".", os.fsdecode(item)))
        elif is_generator(item):
            self.generators.append(item)
        elif not depth or callable(item):
            return
        elif type(item).__module__.startswith("pandas") and hasattr(item, "iloc"):
            columns = [column for _, column in item.items()] if item.ndim == 2 else [item]
            for column in columns:
                if column.dtype.kind in "OUT":
                    self.visit_items(column.tolist(), depth - 1)
        elif is_users(type(item).__module__) or type(item).__name__.endswith("Namespace"):
            self.walk(held_by(item), min(depth - 1, 2))


def is_url(text: str) -> bool:
    return ":" in text and _URL.match(text) is not None and not text.startswith("file://")


def is_bare_name(text: str) -> bool:
    """Whether it could be the name of a file without a suffix, and is no sentence."""
    return re.fullmatch(r"[\w-]{1,64}", text) is not None


def local_paths(strings: Iterable[str]) -> Iterator[str]:
    """Those of `strings` that read as paths. A bare word, as in a vocabulary, does not."""
    for text in strings:
        if ("/" in text or "." in text) and len(text) <= LONGEST_PATH and not is_url(text):
            text = text.strip().removeprefix("file://")  # as from the lines of a list
            if _PATH_LIKE.search(text) and "\n" not in text:
                yield os.path.expanduser(os.path.expandvars(text))


def named_files(mentions: Mentions) -> list[str]:
    """The local files that would count for a computation that has yet to run."""
    paths = [*local_paths(mentions.strings), *implied_paths(mentions)]
    paths += [path for filesystem, path in mentions.handles if filesystem is None]
    return [os.path.abspath(path) for path in paths if os.path.isfile(path)]


def implied_paths(mentions: Mentions) -> set[str]:
    """What the code names by a `Path`, an environment variable, or a name beside its own file."""
    words = [text for text in mentions.strings if _WORD.search(text)]
    variables = [os.environ.get(word, "") for word in words if word.isidentifier()]
    beside = (os.path.join(home, word) for home in set(mentions.homes) for word in words)
    paths = (*mentions.paths, *filter(os.path.exists, (*variables, *beside)))
    return {os.path.join(".", path) for path in paths}


def suffixes_in(mentions: Mentions) -> list[str]:
    return [text for text in mentions.strings if _SUFFIX.fullmatch(text)]


def sidecars(path: str, suffixes: Iterable[str]) -> set[str]:
    """`path` with each suffix added, and with each in place of its own."""
    stems = path, os.path.splitext(path)[0]
    return {stem + suffix for stem in stems for suffix in suffixes} - {path}


def locate(url: str, mentions: Mentions) -> tuple[Any, str]:
    """The filesystem and path of a URL, by the filesystem or the options that come with it."""
    while url.startswith(_ARCHIVES) and "::" in url:
        url = url.partition("::")[2]  # The archive's version covers its members.
    if not is_url(url):
        return None, url.removeprefix("file://")
    scheme = url.rpartition("::")[2].partition("://")[0]
    for filesystem in mentions.filesystems:
        if scheme in filesystems.protocols(filesystems.origin(filesystem)):
            return filesystems.underlying(filesystem, url)
    # The largest is a whole set, where another may be a part of it, as `client_kwargs` is.
    options = max(mentions.options, key=lambda each: len(repr(each)), default={})
    is_web = scheme in ("http", "https")
    return filesystems.underlying(*fsspec.core.url_to_fs(url, **({} if is_web else options)))


def declared_inputs(inputs: Iterable[Any], args: Any, kwargs: dict[str, Any]) -> list[str]:
    """The paths, globs and URLs that ``inputs=`` gives for one call."""
    found: list[Any] = []
    for each in inputs:
        given = _call_with_what_it_takes(each, args, kwargs) if callable(each) else each
        if given is not None:
            found += [given] if isinstance(given, str | bytes | os.PathLike) else given
    return [str(each) if hasattr(each, "fs") else os.fsdecode(each) for each in found]


def _call_with_what_it_takes(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``lambda path: ...`` serves a step that has further arguments too."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a built-in function
        return function(*args[:1])
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        args = args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return function(*args, **kwargs)
