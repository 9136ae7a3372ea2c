"""A fast path for GET requests, which `http` takes once a server has given a plain reply.

A request through aiohttp costs more processor time than storing a small file does, and a body is
copied twice on its way. This client repeats the headers of a request that aiohttp has made, over
connections that it keeps, and receives each body into a buffer that it reuses. It understands only
a reply with a Content-Length. Redirects, cookies, encodings and proxies are left to aiohttp.
"""

from __future__ import annotations

import asyncio
import re
import ssl
from collections.abc import Mapping
from functools import cache
from typing import cast

from yarl import URL

from dask_hybrid.filecache.sources.base import IncompleteReplyError, Span

_SMALL_BUFFER, _LARGE_BUFFER = 256 << 10, 1 << 20  # The head of a reply must fit in the first.
_KEPT_IDLE = 15.0  # seconds
_STATUS_LINE = re.compile(r"HTTP/1\.1 (\d{3})\b ?(.*)")
_NEEDS_AIOHTTP = frozenset({"transfer-encoding", "content-encoding", "set-cookie", "location"})


class NotPlainError(Exception):
    """The reply is of a kind that this client does not understand."""


class CannotConnectError(Exception):
    """The server could not be reached."""


def is_plain(headers: Mapping[str, str]) -> bool:
    """Whether this client can read a reply. `headers` must answer to names in lower case."""
    if any(name in headers for name in _NEEDS_AIOHTTP):
        return False
    return headers.get("content-length", "").isdecimal()


class PlainClient:
    """The connections to one server. Use it on one event loop.

    Parameters
    ----------
    origin
        The server's scheme, host and port.
    headers
        Those to send with every request.
    """

    def __init__(self, origin: URL, headers: Mapping[str, str]) -> None:
        self._origin = origin
        lines = (f"{name}: {value}\r\n" for name, value in headers.items() if name != "Range")
        self._headers = "".join(lines)
        self._idle: list[Connection] = []
        self._closer: asyncio.TimerHandle | None = None

    async def get(self, target: str, span: Span | None) -> Connection:
        """Ask for an encoded path and query. The connection, once it has the head of the reply."""
        wanted = f"Range: {span.header}\r\n" if span else ""
        request = f"GET {target} HTTP/1.1\r\n{self._headers}{wanted}\r\n".encode()
        while self._idle:
            try:
                return await self._idle.pop().send(request)
            except _ClosedWhileIdleError:
                continue
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self),
                self._origin.raw_host or "",
                self._origin.port or 0,
                ssl=_tls_context() if self._origin.scheme == "https" else None,
                happy_eyeballs_delay=0.25,
            )
        except ssl.SSLError as error:  # aiohttp may have been given other certificates.
            raise NotPlainError from error
        except OSError as error:
            raise CannotConnectError from error
        return await connection.send(request)

    def keep(self, connection: Connection) -> None:
        self._idle.append(connection)
        if not self._closer:
            self._closer = asyncio.get_running_loop().call_later(_KEPT_IDLE, self._close_idle)

    def _close_idle(self) -> None:
        self._closer = None
        while self._idle:
            self._idle.pop().close()


class _ClosedWhileIdleError(ConnectionError):
    """The server closed the connection without a reply, as it may do with an idle one."""


class Connection(asyncio.BufferedProtocol):
    """One connection, and the reply that it is receiving."""

    _transport: asyncio.Transport

    def __init__(self, client: PlainClient) -> None:
        self.status, self.reason = 0, ""
        #: With names in lower case.
        self.headers: dict[str, str] = {}
        self._client = client
        self._buffer = bytearray(_SMALL_BUFFER)
        self._start = self._stop = 0  # of what is in the buffer and has not been read
        self._unread = 0  # bytes of the body
        self._closed = False
        self._arrival: asyncio.Future[None] | None = None

    async def send(self, request: bytes) -> Connection:
        try:
            if self._closed or self._start < self._stop:  # Some servers say 408 as they close.
                raise _ClosedWhileIdleError("The server closed the connection.")
            self._start = self._stop = 0
            self._transport.resume_reading()
            self._transport.write(request)
            while (end := self._buffer.find(b"\r\n\r\n", 0, self._stop)) < 0:
                if self._stop == len(self._buffer):
                    raise NotPlainError
                if self._closed:
                    kind = IncompleteReplyError if self._stop else _ClosedWhileIdleError
                    raise kind("The server closed the connection without a reply.")
                await self._next_arrival()
            self._parse_head(self._buffer[:end].decode(errors="surrogateescape"))
            self._start = end + 4
        except BaseException:
            self.close()
            raise
        return self

    async def read(self) -> memoryview:
        """The next piece of the body, valid until the next call; nothing at its end."""
        if self._unread and self._start == self._stop:
            self._start = self._stop = 0
            if self._unread > _SMALL_BUFFER and len(self._buffer) < _LARGE_BUFFER:
                self._buffer = bytearray(_LARGE_BUFFER)
            self._transport.resume_reading()
            while not (self._stop or self._closed):
                await self._next_arrival()
        start, count = self._start, min(self._stop - self._start, self._unread)
        self._start, self._unread = start + count, self._unread - count
        return memoryview(self._buffer)[start : start + count]

    def release(self) -> None:
        """End the reply, and keep the connection if it can take another."""
        if self._unread == self._stop - self._start:  # such as the short body of an error
            self._start, self._unread = self._stop, 0
        if self._unread or self._closed or "close" in self.headers.get("connection", "").lower():
            self.close()
        else:
            self._client.keep(self)

    def close(self) -> None:
        self._closed = True
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)[self._stop :]

    def buffer_updated(self, nbytes: int) -> None:
        self._stop += nbytes
        if self._stop == len(self._buffer):
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._wake()

    def _parse_head(self, head: str) -> None:
        first, *lines = head.split("\r\n")
        fields = (line.partition(":") for line in lines)
        self.headers = {name.lower(): value.strip() for name, _, value in fields}
        if not (status := _STATUS_LINE.fullmatch(first)):
            raise NotPlainError
        self.status, self.reason = int(status[1]), status[2]
        if self.status in (200, 206) and is_plain(self.headers):
            self._unread = int(self.headers["content-length"])
        elif self.status >= 400:  # Its body is not needed, so its length may be unknown.
            self._unread = int(self.headers["content-length"]) if is_plain(self.headers) else -1
        else:
            raise NotPlainError

    def _next_arrival(self) -> asyncio.Future[None]:
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
