"""``dask-hybrid cache``: fill, inspect and empty this node's cache."""

from __future__ import annotations

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
import fsspec
from dask.utils import format_bytes
from tqdm import tqdm

from dask_hybrid.cli import plain_errors
from dask_hybrid.core import config
from dask_hybrid.core.display import printable, table
from dask_hybrid.core.storage.store import Blobs, store_at
from dask_hybrid.filecache.filesystem import SSDCacheFileSystem
from dask_hybrid.filecache.prefetch import Prefetch
from dask_hybrid.filecache.settings import cache_folder
from dask_hybrid.filecache.target import PREFIX, without_prefix

if TYPE_CHECKING:
    from dask_hybrid.optimizer.resultcache.entries import Entries

_UNNAMED = "(older release)"
_directory = click.option(
    "--directory", metavar="PATH", help="The cache's folder, in place of hybrid.cache.directory."
)


@click.group()
def cache() -> None:
    """Fill, inspect and empty this node's cache of files and results."""


@cache.command()
@click.argument("urls", nargs=-1, required=True)
@_directory
@click.option("--max-size", metavar="SIZE", help="The limit, in place of hybrid.cache.max-size.")
@click.option(
    "-o",
    "--option",
    "options",
    metavar="NAME=VALUE",
    multiple=True,
    help="An option of the source, such as anon=true. VALUE is JSON, or else text.",
)
def fetch(
    urls: tuple[str, ...], directory: str | None, max_size: str | None, options: tuple[str, ...]
) -> None:
    """Copy files, folders or quoted globs into the cache."""
    with plain_errors():
        given = dict(map(_option, options))
        config.get("cache.max-size", max_size, argument="--max-size")
        arguments = {
            "cache_storage": cache_folder(directory, "--directory"),
            "max_size": max_size,
            **given,
        }
        # fsspec would take a bare word, such as "data", for a protocol.
        names = [name if ":" in name else f"file://{name}" for name in without_prefix(urls)]
        sources = [fsspec.core.url_to_fs(PREFIX + name, **arguments)[0] for name in names]
    with ThreadPoolExecutor(16) as threads:
        paths = list(threads.map(_with_slash_if_web_folder, sources, urls))
    handles = [fs.prefetch(path) for fs, path in zip(sources, paths, strict=True)]
    try:
        done, total, copied = _follow(handles)
    finally:
        for handle in handles:
            handle.cancel()
    errors = {path: error for handle in handles for path, error in handle.errors.items()}
    for path, error in errors.items():
        reason = "no such file" if isinstance(error, FileNotFoundError) else str(error)
        click.echo(f"{path}: {reason or type(error).__name__}", err=True)
    click.echo(f"{done - len(errors)} of {total} files are cached; copied {format_bytes(copied)}.")
    if done < total:
        raise click.ClickException(
            "The rest do not fit. Raise --max-size, or give a larger disk as --directory."
        )
    if errors:
        raise SystemExit(1)


@cache.command()
@_directory
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
def stats(directory: str | None, as_json: bool) -> None:
    """Show what the cache holds, and how often it has been hit."""
    with plain_errors():
        figures = SSDCacheFileSystem(
            "file", cache_storage=cache_folder(directory, "--directory")
        ).stats()
    if as_json:
        return click.echo(json.dumps(figures, indent=2))
    limit, reads = figures["max_size"], figures["hits"] + figures["misses"]
    rows = {
        "Directory": figures["directory"],
        "Size": format_bytes(figures["disk_bytes"])
        + ("" if limit is None else f" of {format_bytes(limit)}"),
        "Files": f"{figures['files']} whole, {figures['partial_files']} in part",
        "Results": f"{figures['results']} ({format_bytes(figures['result_bytes'])})",
        "Hits": f"{figures['hits']} of {reads} reads",
        "Fetched": format_bytes(figures["bytes_fetched"]),
        "Evictions": figures["evictions"],
    }
    for name, value in rows.items():
        click.echo(f"{name:10} {value}")


@cache.command()
@_directory
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with bytes and Unix times.")
def results(directory: str | None, as_json: bool) -> None:
    """List the stored results by name, the last used first."""
    rows: dict[str, dict[str, Any]] = {}
    with plain_errors():
        for blob, label in _entries(directory).labelled():
            name = label.name if label else _UNNAMED
            row = rows.setdefault(name, {"name": name, "chunks": 0, "bytes": 0, "used": blob.used})
            row["chunks"] += not label or label.functions is not None
            row["bytes"] += blob.size
    if as_json:
        return click.echo(json.dumps(list(rows.values()), indent=2))
    cells = [
        (
            printable(row["name"]),
            row["chunks"],
            format_bytes(row["bytes"]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(row["used"])),
        )
        for row in rows.values()
    ]
    click.echo(table(["Name", "Chunks", "Size", "Last used"], cells) if rows else "No results.")


@cache.command()
@click.argument("names", nargs=-1)
@click.option("--results", "only_results", is_flag=True, help="All results, and no downloads.")
@_directory
def clear(names: tuple[str, ...], only_results: bool, directory: str | None) -> None:
    """Delete the results of these names. With none, delete all cached files and results."""
    with plain_errors():
        if names or only_results:
            freed, in_use = _clear_results(_entries(directory), names), 0
        else:
            freed, in_use = store_at(cache_folder(directory, "--directory")).clear()
    click.echo(f"Freed {format_bytes(freed)}.")
    if in_use:
        click.echo(f"{format_bytes(in_use)} is in use, and goes once its readers have finished.")


def _entries(directory: str | None) -> Entries:
    from dask_hybrid.optimizer.resultcache.entries import Entries

    return Entries(Blobs(cache_folder(directory, "--directory")))


def _clear_results(entries: Entries, names: tuple[str, ...]) -> int:
    named = [(blob, label.name if label else _UNNAMED) for blob, label in entries.labelled()]
    if unknown := sorted(set(names).difference(name for _, name in named)):
        raise ValueError(f"No result is named {unknown[0]!r}. See: dask-hybrid cache results")
    blobs = [blob for blob, name in named if name in names or not names]
    entries.remove(blobs)
    return sum(blob.size for blob in blobs)


def _with_slash_if_web_folder(fs: SSDCacheFileSystem, url: str) -> str:
    """A web server sends a folder's name on to the same with a slash, which is a page of links."""
    name = without_prefix(url)
    with suppress(OSError):  # The prefetch will report it.
        if name.startswith("http") and fs.fs.info(name).get("url", "").endswith("/"):
            return f"{name.rstrip('/')}/"
    return url


def _follow(handles: list[Prefetch]) -> tuple[int, int, int]:
    """Show progress until all is done or the cache is full: files done, files in all, bytes."""
    paused = 0
    with tqdm(unit="file", disable=None, leave=False) as bar:
        while True:
            finished = all(handle.wait(0.1) for handle in handles)
            done, total, copied, waiting = map(
                sum, zip(*(h.progress() for h in handles), strict=True)
            )
            paused = paused + 1 if waiting else 0
            if finished or paused >= 5:
                return done, total, copied
            bar.total = total
            bar.set_postfix_str(format_bytes(copied), refresh=False)
            bar.update(done - bar.n)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--option is {text!r}; it must be NAME=VALUE.")
    with suppress(ValueError):
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    return name, value
