"""Digests of code and values, which are equal across processes.

`hasher` walks a graph of objects, and `objects` says which function describes each type. The result
cache keys its entries by these digests. `code` has the far cheaper digest of learned durations.
Here is how the hasher says no, without giving away a secret.
"""

from __future__ import annotations

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*|\S(?=\?[\w.%-]+=))\?[^\s'\"]*")


class UnhashableError(Exception):
    """Something could change a result and not its digest. The message says what to do."""


def redact(text: str) -> str:
    """`text` without the user names, passwords and query strings of the URLs in it."""
    return _QUERY.sub(r"\1?...", _USER.sub("", text))


def describe_error(error: BaseException) -> str:
    return redact(f"{type(error).__name__}: {error}")[:200]


def kind_of(value: object) -> str:
    """The name of a value's type. Messages never show a repr, which may hold a credential."""
    cls = type(value)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
