"""From what the objects mention to the files that exist, with their versions."""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dask_hybrid import config
from dask_hybrid.resultcache.fingerprint import local, names, remote
from dask_hybrid.resultcache.fingerprint.bindings import Bindings, Uninstalled
from dask_hybrid.resultcache.fingerprint.inputs import Absent, Input, concurrently
from dask_hybrid.resultcache.fingerprint.loaders import FreshMemo, FreshSetup, SetupUse
from dask_hybrid.resultcache.fingerprint.mentions import (
    CONFIGURES_STORAGE,
    LISTS_FOLDERS,
    READS_ENVIRONMENT,
    Mentions,
)
from dask_hybrid.resultcache.fingerprint.record import Guard
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable, redact

# Any word may become the name of a file, but the words of a text are too many to watch.
_MOST_ABSENT_WORDS = 64
_LIST_FROM = 500  # names looked up, after which one listing of the working directory is quicker


class Context:
    """What the objects of one fingerprint, together, say about how to read their strings."""

    def __init__(self, mentions: Iterable[Mentions]) -> None:
        setting = [each for each in mentions if each.sets_context]
        self.habits = frozenset(habit for each in setting for habit in each.habits)
        self.suffixes = frozenset(suffix for each in setting for suffix in each.suffixes)
        self.filesystems = {id(fs): fs for each in setting for fs in each.filesystems}
        options = {repr(found): found for each in setting for found in each.options}
        # One that stands inside another, as `client_kwargs` does, is not a whole set.
        self.options = {k: v for k, v in options.items() if sum(k in text for text in options) == 1}
        self.key = (
            (self.habits, self.suffixes, *self.filesystems, *self.options) if setting else None
        )


class Findings(NamedTuple):
    inputs: tuple[Input, ...]
    guards: tuple[Guard, ...]
    environment: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Environment:
    """Digests of the environment variables that the code may read."""

    variables: tuple[tuple[str, str], ...]

    def change(self) -> str | None:
        for name, digest in self.variables:
            if _variable(name) != digest:
                return f"the environment variable {name} differs from the client's"
        return None


class Survey:
    """Looks up each name once, and each shared object's names once, in a planning run."""

    def __init__(self) -> None:
        self._findings: dict[tuple[Mentions, Any], Findings | Unfingerprintable] = {}
        self._local: dict[str, Input | None] = {}
        self._remote = remote.Lookups()

    def findings(self, mentions: Mentions, context: Context) -> Findings:
        key = mentions, context.key
        found = self._findings.get(key)
        if found is None:
            try:
                found = self._survey(mentions, context)
            except Unfingerprintable as refusal:
                found = refusal
            self._findings[key] = found
        if isinstance(found, Unfingerprintable):
            raise Unfingerprintable(str(found))
        return found

    def look_ahead(self, batch: Iterable[tuple[Mentions, Context]]) -> None:
        """Look up all the remote names in `batch` at once."""
        places: list[remote.Place] = []
        for mentions, context in batch:
            try:
                places += self._places(mentions, mentions.strings, context)
            except Unfingerprintable:
                continue  # raised again for the fingerprint that it concerns
        places = [place for place in places if place.filesystem is not None]
        concurrently(self._remote.prepare, self._remote.unknown(places))

    def _survey(self, mentions: Mentions, context: Context) -> Findings:
        strings = mentions.strings | {text.strip() for text in mentions.strings}  # as from a list
        guards: list[Guard] = [Bindings(mentions.bindings)] if mentions.bindings else []
        guards += mentions.guards
        if mentions.uninstalled:
            guards.append(Uninstalled(tuple(mentions.uninstalled)))
        guards += [FreshMemo(function) for function in mentions.memos]
        guards += [self._setup_guard(use, context) for use in mentions.setups]
        environment: tuple[tuple[str, str], ...] = ()
        if READS_ENVIRONMENT in context.habits:
            variables = sorted(s for s in strings if s.isidentifier() and _is_variable(s))
            environment = tuple((name, _variable(name)) for name in variables)
            guards.append(Environment(environment))
            strings = strings | {os.environ[name] for name in variables if name in os.environ}

        places = self._places(mentions, strings, context)
        paths = [place.path for place in places if place.filesystem is None]
        inputs, absent, words = [], [], []
        paths += self._local_paths(strings, context)
        for path in paths + self._sidecars(paths, context):
            if found := self._local_input(path):
                inputs.append(found)
            elif names.looks_like_path(path) or names.is_pattern(path):
                absent.append(path)
            elif path.replace("-", "_").isidentifier():
                words.append(path)
        absent += words if len(words) <= _MOST_ABSENT_WORDS else []

        elsewhere = []
        if places := [place for place in places if place.filesystem is not None]:
            concurrently(self._remote.version, self._remote.unknown(places))
            for place in places:
                found = Input(place.url, self._remote.version(place), place.path, place.filesystem)
                if found.version:
                    inputs.append(found)
                elif not place.guessed:
                    elsewhere.append(found)
        if absent or elsewhere:
            guards.append(Absent(tuple(absent), tuple(elsewhere), self._skip))
        return Findings(tuple(inputs), tuple(guards), environment)

    def _setup_guard(self, use: SetupUse, context: Context) -> FreshSetup:
        found = [self.findings(each, context) for each in use.mentions]
        versions = sorted({(each.url, each.version) for part in found for each in part.inputs})
        if not versions and any(each.loads for each in use.mentions):
            raise Unfingerprintable(
                f"the setup of {use.name} loads something but names no file that exists, so new"
                " weights would go unnoticed; give it the path or URL that it loads"
            )
        state = ascii((use.digest, versions, sorted(e for part in found for e in part.environment)))
        return FreshSetup(use.setup, use.setup.token, hashlib.sha256(state.encode()).hexdigest())

    def _local_paths(self, strings: set[str], context: Context) -> list[str]:
        paths = []
        lists_folders = LISTS_FOLDERS in context.habits
        for text in strings:
            if text.isalnum():
                paths.append(text)
            elif not names.is_url(text):
                paths += names.local_paths(text, lists_folders=lists_folders)
        return paths

    def _sidecars(self, paths: Sequence[str], context: Context) -> list[str]:
        """The files that the code may reach by giving one of `paths` another suffix."""
        found: list[str] = []
        for path in filter(names.has_word, paths if context.suffixes else ()):
            beside = names.sidecars(path, context.suffixes)
            found += beside if self._local_input(path) else filter(self._local_input, beside)
        return found

    def _local_input(self, path: str) -> Input | None:
        if not self._may_exist(path):
            return None
        if path not in self._local:
            version = local.version(path, self._skip)
            found = Input(os.path.abspath(path), version, path, None, self._skip)
            self._local[path] = found if version else None
        return self._local[path]

    def _may_exist(self, path: str) -> bool:
        """Settles most strings without a system call."""
        if len(self._local) < _LIST_FROM:
            return not glob.has_magic(path) or names.is_pattern(path) or os.path.lexists(path)
        first = path.partition("/")[0]
        if first in ("", ".", "..") or first in self._here:
            return True
        return names.is_pattern(path) and bool(fnmatch.filter(self._here, first))

    @cached_property
    def _here(self) -> frozenset[str]:
        try:
            return frozenset(os.listdir())
        except FileNotFoundError:
            return frozenset()
        except OSError as error:
            raise Unfingerprintable(
                f"the working directory cannot be listed ({error.strerror}), so relative paths"
                " cannot be watched; change to another"
            ) from None

    @cached_property
    def _skip(self) -> tuple[str, ...]:
        # Otherwise, storing an entry would change a named folder that holds the cache.
        return os.path.realpath(config.directory()), os.path.realpath(config.cache_directory())

    def _places(
        self, mentions: Mentions, strings: set[str], context: Context
    ) -> Sequence[remote.Place]:
        places = [remote.Place(fs, path) for fs, path in mentions.places]
        for text in strings:
            if ":" in text or context.filesystems:
                places += self._interpretations(text, context)
        return places

    def _interpretations(self, text: str, context: Context) -> Iterator[remote.Place]:
        filesystems = context.filesystems.values()
        if not names.is_url(text):
            yield from (p for fs in filesystems if (p := remote.guess(fs, text)))
        elif "\n" not in text and not text.endswith("://"):
            # A URL is read with the filesystem or the options that come with it, if any do.
            owners = [fs for fs in filesystems if remote.serves(fs, text)]
            yield from (remote.place_on(fs, text) for fs in owners)
            unknown = CONFIGURES_STORAGE in context.habits and not (owners or context.options)
            if unknown and not text.startswith("http"):
                raise Unfingerprintable(
                    f"the code builds its own storage options, so {redact(text)} cannot be looked"
                    " up; pass them as storage_options=, or pass the filesystem"
                )
            for options in context.options.values() or ([] if owners else [{}]):
                yield remote.place_at(text, options)


def _is_variable(name: str) -> bool:
    return name in os.environ or name.isupper()


def _variable(name: str) -> str:
    value = os.environ.get(name)
    return "" if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()
