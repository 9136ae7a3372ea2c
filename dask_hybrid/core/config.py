"""Settings under ``hybrid.*`` in ``dask.config``, and their checks."""

from __future__ import annotations

import math
import os
import re
import site
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

Parser = Callable[[Any], Any]

_MISSPELT_ROOT = re.compile(r"(dask[-_])?hybrid(\.|$)", re.IGNORECASE)


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError
    return word in ("true", "yes", "on", "1")


def _flag_or_auto(value: Any) -> bool | str:
    return "auto" if str(value).strip().lower() == "auto" else _flag(value)


def _number(value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not low <= float(value) <= high:
        raise ValueError
    return float(value)


def whole_number(value: Any, name: str, least: int = 0) -> int:
    """Of a setting or an argument, which may be written as ``4``, ``4.0`` or ``"4"``."""
    with suppress(TypeError, ValueError, ArithmeticError):
        number = Decimal(value) if isinstance(value, str) else value
        if not isinstance(value, bool) and int(number) == number >= least:
            return int(number)
    raise ValueError(f"{name} is {value!r}; it must be a whole number from {least}.")


def _whole(least: int) -> tuple[Parser, str]:
    return lambda value: whole_number(value, "it", least), f"a whole number from {least}"


def _with_digit(value: str) -> str:
    # Dask reads a bare unit, and even "", as one of that unit.
    if not any(c.isdigit() for c in value):
        raise ValueError
    return value.strip()


def _size(value: Any) -> int:
    if isinstance(value, str):
        from dask.utils import parse_bytes

        value = parse_bytes(_with_digit(value))
    return int(_number(value))


def _share(value: Any) -> float:
    text = str(value).strip()
    if text.endswith("%"):
        return _number(text[:-1], 0, 100) / 100
    return _number(float(value) if isinstance(value, bool) else value, 0, 1)


def _share_or_size(value: Any) -> float:
    text = str(value).strip()
    if text.endswith("%"):
        return _share(text)
    return _size(value) if text[-1:].isalpha() else _number(value)


def _rate(value: Any) -> float:
    return _number(_size(value.removesuffix("/s") if isinstance(value, str) else value), 1)


def seconds(value: Any) -> float:
    """Of a setting or an option, such as ``30``, ``"5 minutes"`` or a timedelta."""
    if isinstance(value, str):
        from dask.utils import parse_timedelta

        value = parse_timedelta(_with_digit(value))
    number = _number(value.total_seconds() if isinstance(value, timedelta) else value)
    return min(number, 1e9)  # Thirty years will do for ever, and a lock can wait that long.


def _folder(value: Any) -> Path:
    if not os.fspath(value).strip():
        raise ValueError
    return Path(os.path.expandvars(value)).expanduser().absolute()


def _word(*words: str) -> tuple[Parser, str]:
    return lambda value: words[words.index(str(value).strip().lower())], " or ".join(words)


def _freshness(value: Any) -> str | float:
    word = str(value).strip().lower()
    return word if word in ("once", "always", "never") else seconds(value)


def _pool(value: Any) -> int | dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else whole_number(value, "it")


def _optional(parser: Parser) -> Parser:
    return lambda value: None if value is None else parser(value)


_FLAG = _flag, "true or false"
_SIZE = _size, 'a size such as "10 GB"'
_DURATION = seconds, 'a duration such as "30s"'
_FOLDER = _optional(_folder), "the path of a folder"
_POOL = _optional(_pool), "a number of workers, or a mapping of options"
_SETTINGS: dict[str, tuple[Parser, str]] = {
    "directory": _FOLDER,
    "history": _FLAG,
    "emulate-gpu": _FLAG,
    "gpu.memory-limit": (_share_or_size, 'a share from 0 to 1, or a size such as "10 GB"'),
    "gpu.overlap": _whole(0),
    "gpu.on-error": _word("cpu", "raise"),
    "gpu.emulated-bandwidth": (_rate, 'bytes a second, such as "10 GB/s"'),
    "scheduler.queue": _word("tqdp", "fifo"),
    "scheduler.ageing": (lambda value: _number(value, 1e-9, 1), "a number above 0 and up to 1"),
    "scheduler.plain": _word("any", "cpu", "gpu"),
    "scheduler.accelerate": _FLAG,
    "scheduler.verify": (_share, 'a share from 0 to 1, such as 0.1 or "10%"'),
    "cache.directory": _FOLDER,
    "cache.max-size": (_optional(_size), _SIZE[1]),
    "cache.min-free": _SIZE,
    "cache.check": (_freshness, 'once, always, never or a duration such as "5 minutes"'),
    "cache.connections": _whole(1),
    "cache.retries": _whole(0),
    "cache.timeout": _DURATION,
    "optimizer.reorder": _FLAG,
    "optimizer.cache": (_flag_or_auto, 'true, false or "auto"'),
    "optimizer.fuse": _FLAG,
    "optimizer.profile-budget": _DURATION,
    "cluster.cpu": _POOL,
    "cluster.gpu": _POOL,
    "stream.memory-limit": _SIZE,
    "stream.shuffle-buffer": (_optional(_size), _SIZE[1]),
}

# The defaults that the file cache needs, as hybrid.yaml has them, for `_is_untouched` processes.
_CACHE_DEFAULTS = {
    "directory": None,
    "cache.directory": None,
    "cache.max-size": None,
    "cache.min-free": 2 * 10**9,
    "cache.check": "once",
    "cache.connections": 32,
    "cache.retries": 5,
    "cache.timeout": 30,
}


def _is_untouched() -> bool:
    """Whether nothing can have changed one of our settings in this process.

    Importing Dask takes a quarter of a second, which a program that only reads ``ssdcache::``
    URLs would otherwise wait before its first copy begins.
    """
    return "dask" not in sys.modules and not _has_dask_settings()


@cache
def _has_dask_settings() -> bool:
    """Whether the environment or a file of Dask's may hold one of our settings."""
    variables = [name.upper() for name in os.environ if name.startswith("DASK_")]
    if any("HYBRID" in name or name.endswith("CONFIG") for name in variables):
        return True
    try:
        files = [file for folder in _dask_folders() for file in Path(folder).glob("*")]
        return any(b"hybrid" in file.read_bytes().lower().replace(b"\0", b"") for file in files)
    except OSError:
        return True


def _dask_folders() -> list[str]:
    prefixes = ["/", sys.prefix, *site.PREFIXES]
    return [os.path.expanduser("~/.config/dask"), *(os.path.join(p, "etc/dask") for p in prefixes)]


@cache
def _defaults() -> dict[str, Any]:
    import dask.config
    import yaml

    defaults = yaml.safe_load(Path(__file__).with_name("hybrid.yaml").read_text())
    # Dask would put a section of defaults in the place of a value that the user gave it.
    stated = dask.config.config.get("hybrid")
    given = stated.items() if isinstance(stated, dict) else ()
    misplaced = {name: value for name, value in given if not isinstance(value, dict | None)}
    dask.config.update_defaults(defaults)
    dask.config.config["hybrid"].update(misplaced)
    if not isinstance(stated, dict | None):
        dask.config.config["hybrid"] = stated
    return defaults


def _stated(key: str) -> Any:
    if key in _CACHE_DEFAULTS and _is_untouched():
        return _CACHE_DEFAULTS[key]
    import dask.config

    default = dask.config.get(f"hybrid.{key}", config=_defaults())
    _check_keys(key.rpartition(".")[0])
    # If the defaults were registered inside dask.config.set, leaving it took them away.
    return dask.config.get(f"hybrid.{key}", default)


def cache_settings() -> list[Any]:
    """All that configures the file cache, unchecked, to tell whether any of it has changed."""
    if _is_untouched():
        return []
    import dask.config

    _defaults()
    return [dask.config.get(f"hybrid.{key}", None) for key in ("directory", "cache")]


def get(key: str, override: Any = None, *, argument: str | None = None) -> Any:
    """The checked value of ``hybrid.<key>``, or of `override` if that is not None.

    Sizes come back in bytes, durations in seconds and folders as absolute paths. A bad value
    raises ValueError naming the setting, or the `argument` through which it was overridden. So
    does anything beside it in its section that is no setting, as that may have been meant for it.
    """
    parser, expected = _SETTINGS[key]
    value = _stated(key) if override is None else override
    try:
        return parser(value)
    except (ValueError, TypeError, KeyError, IndexError, OverflowError):
        name = argument if argument and override is not None else f"hybrid.{key}"
        raise ValueError(f"{name} is {value!r}; it must be {expected}.") from None


def directory() -> Path:
    """Home of the history and the profiles. It may not exist yet."""
    if chosen := get("directory"):
        return chosen
    import platformdirs  # slow

    return platformdirs.user_cache_path("dask-hybrid")


def cache_directory() -> Path:
    """Home of the file cache and the result cache on this node. It may not exist yet."""
    return get("cache.directory") or directory() / "cache"


def changed() -> dict[str, Any]:
    """The checked settings that differ from their defaults, for another machine to adopt.

    A folder stays as it was written, since its variables are that machine's to expand.
    """
    import dask.config

    return {
        key: _stated(key) if kind is _FOLDER else get(key)
        for key, kind in _SETTINGS.items()
        if _stated(key) != dask.config.get(f"hybrid.{key}", config=_defaults())
    }


def check() -> None:
    """Raise ValueError for a misspelt ``hybrid.*`` key or a bad value."""
    for key in _SETTINGS:
        get(key)


def _check_keys(section: str) -> None:
    """Raise ValueError for whatever, on the way to this section or in it, nothing would read."""
    import dask.config

    for name in list(dask.config.config):  # Other threads set and unset theirs.
        if name != "hybrid" and _MISSPELT_ROOT.match(str(name)):
            raise ValueError(f"{name} is not read. Nest each setting under `hybrid:`.")
    stated: Any = dask.config.config
    known, where = _defaults(), ""
    for name in filter(None, ("hybrid", section)):
        stated, known, where = stated.get(name), known[name], f"{where}.{name}".lstrip(".")
        if stated is None:
            return
        if not isinstance(stated, Mapping):
            raise ValueError(f"{where} is {stated!r}; it is a section, of: {', '.join(known)}.")
        for key in stated.keys() - known.keys():
            if str(key).replace("_", "-") not in known:
                raise ValueError(_not_a_setting(f"{where}.{key}".removeprefix("hybrid.")))


def _not_a_setting(key: str) -> str:
    import difflib

    if key.replace("_", "-") in _SETTINGS:
        section, name = key.split(".")
        return (
            f"hybrid.{key} is written as one key, which Dask does not read. In YAML, put "
            f"`{name}:` on a line of its own, indented under `{section}:`."
        )
    # A setting that lacks its section is nearest to itself.
    named = [each for each in _SETTINGS if each.endswith("." + key.rpartition(".")[2])]
    (nearest,) = difflib.get_close_matches(key, named or _SETTINGS, n=1, cutoff=0)
    return f"hybrid.{key} is not a setting. Did you mean hybrid.{nearest}?"


if "dask" in sys.modules:
    _defaults()  # so that dask.config shows them
