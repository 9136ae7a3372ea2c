"""The ``dask-hybrid`` command."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import click

# Each is defined in the module of its name.
_COMMANDS = "cache", "demo", "doctor", "history", "worker"


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the command with the message of a user's mistake, and without a traceback."""
    from dask_hybrid.core.storage import StoreUnavailableError

    try:
        yield
    except StoreUnavailableError as problem:
        raise click.ClickException(f"The cache cannot be used: {problem}") from None
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise click.ClickException(str(error)) from None


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that ``cache`` starts without ``distributed``."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)


@click.group("hybrid", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dask-hybrid")
def main() -> None:
    """CPU/GPU scheduling, a local-SSD file cache and a graph optimizer for Dask."""
