"""A worker process of the local pool, from both of its ends.

`multiprocessing` would either fork a process that has threads, or run the user's script again.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import traceback
from time import perf_counter
from typing import Any

import cloudpickle
import dask.config
import numpy as np

from dask_hybrid.stream.executors.shipping import Shipped
from dask_hybrid.stream.stages.blocks import TRANSFER, Load

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from dask_hybrid.stream.executors.child import serve; serve(int(sys.argv[1]))"
)
# One thread each, as Dask's workers have it. And glibc must not hand every image's memory back to
# the system, only to fault it in again for the next.
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_COUNT = struct.Struct("<Q")
_OUT_OF_BAND = 1 << 16  # bytes from which an array is sent without a copy


class CannotTravel(Exception):
    """A task or its result does not survive pickling."""


class Child:
    """The parent's end. Use it from one thread at a time, except for `kill`."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        settings = json.loads(json.dumps({"hybrid": dask.config.get("hybrid", {})}, default=str))
        inherited = {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(settings)}
        path = json.dumps(list(map(os.fspath, sys.path)))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), path],
                stdin=subprocess.DEVNULL,
                env=_ENVIRONMENT | os.environ | inherited,
                pass_fds=[theirs.fileno()],
            )
        self._known: str | None = None  # the leg that it holds

    def run(self, leg: Shipped, load: Load, inputs: list[Any]) -> Load:
        """Raises what the leg raised; ConnectionError only if the process died."""
        _send(self._socket, _pack((None if leg.token == self._known else leg, load, inputs)))
        frames, seconds = _receive(self._socket)
        result = _unpack(frames)
        self._known = None if isinstance(result, CannotTravel) else leg.token
        if isinstance(result, Exception):
            raise result
        result.costs.spend(TRANSFER, seconds)
        return result

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    connection = socket.socket(fileno=descriptor)
    connection.setblocking(True)
    leg = None
    try:
        while True:
            frames, _ = _receive(connection)
            try:
                shipped, load, inputs = _unpack(frames)
                leg = _unpack([shipped.pickled]) if shipped else leg
                reply = _pack(_attempt(leg, load, inputs))
            except CannotTravel as problem:
                reply = _pack(problem)
            sys.stdout.flush()
            _send(connection, reply)
            frames = load = inputs = reply = None  # type: ignore[assignment]
    except ConnectionError:  # The parent has gone.
        return


def _attempt(leg: Any, load: Load, inputs: list[Any]) -> Load | Exception:
    try:
        return leg(load, *inputs)
    except Exception as error:
        if isinstance(error, ConnectionError):
            error = OSError(str(error))
        error.add_note(f"In the worker process:\n{traceback.format_exc()}")
        return error


def _pack(message: Any) -> list[Any]:
    frames: list[Any] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < _OUT_OF_BAND:
            return small
        frames.append(buffer.raw())
        return False

    try:
        return [cloudpickle.dumps(message, protocol=5, buffer_callback=in_band), *frames]
    except Exception as error:
        raise CannotTravel(f"{type(error).__name__}: {error}") from None


def _unpack(frames: list[Any]) -> Any:
    try:
        return pickle.loads(frames[0], buffers=frames[1:])
    except Exception as error:
        raise CannotTravel(f"{type(error).__name__}: {error}") from None


def _send(connection: socket.socket, frames: list[Any]) -> None:
    connection.sendall(b"".join(map(_COUNT.pack, [len(frames), *map(len, frames)])))
    for frame in frames:
        connection.sendall(frame)


def _receive(connection: socket.socket) -> tuple[list[Any], float]:
    """The frames, and the seconds from their first byte to their last."""
    (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
    began = perf_counter()
    sizes = _COUNT.iter_unpack(_read(connection, count * _COUNT.size))
    return [_read(connection, size) for (size,) in sizes], perf_counter() - began


def _read(connection: socket.socket, size: int) -> memoryview:
    view = rest = np.empty(size, np.uint8).data
    while len(rest):
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return view
