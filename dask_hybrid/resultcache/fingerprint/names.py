"""Which paths, patterns and URLs a string could stand for. Nothing here does I/O."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable

LONGEST = 4096

_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]*://|(?:[a-z]+::)+/")
_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,9}$")
_WORD = re.compile(r"[^\W_]")
_FIELD = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?0?\d*[dis]")
_REGEX = re.compile(r"[\\^$|()+]|^\.[*?]")
_LOCAL = ("file://", "local://")


def is_url(text: str) -> bool:
    return ":" in text and _URL.match(text) is not None and not text.startswith(_LOCAL)


def has_word(text: str) -> bool:
    return _WORD.search(text) is not None


def looks_like_path(text: str) -> bool:
    return "/" in text or _SUFFIX.search(text) is not None


def is_suffix(text: str) -> bool:
    return _SUFFIX.fullmatch(text) is not None


def sidecars(path: str, suffixes: Iterable[str]) -> list[str]:
    """`path` with each suffix added, and with each in place of its own."""
    stems = dict.fromkeys((path, os.path.splitext(path)[0]))
    return [stem + suffix for stem in stems for suffix in suffixes if stem + suffix != path]


def without_fields(text: str) -> str:
    """A template such as ``part-{}.csv`` as the glob that matches all that it can become."""
    return _FIELD.sub("*", text) if "{" in text or "%" in text else text


def local_paths(text: str, *, lists_folders: bool) -> list[str]:
    """The paths and globs that `text` may mean on this machine."""
    if "\n" in text or "\0" in text:
        return []
    if not has_word(text):
        # In most code "/", "." and "*" are separators and wildcards for text.
        return [text] if lists_folders and text in (".", "./", "..", "../", "*", "./*") else []
    for prefix in _LOCAL:
        text = text.removeprefix(prefix)
    paths = [text]
    if text.startswith("~") or "$" in text:
        paths.append(os.path.expanduser(os.path.expandvars(text)))
    if looks_like_path(text) and has_word(pattern := without_fields(paths[-1])):
        paths.append(pattern)
    return list(dict.fromkeys(paths))


def is_pattern(path: str) -> bool:
    """Whether `path` reads as a glob, and not as a regular expression or a question."""
    return glob.has_magic(path) and (
        looks_like_path(path) or not (" " in path or _REGEX.search(path))
    )
