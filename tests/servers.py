"""Real HTTP and S3 servers on loopback, in threads of the test's own process."""

import gzip
import hashlib
import logging
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

PIECE = 64 * 1024


@dataclass
class Hold:
    """Stops the bodies of one object at a byte, until `release` is set."""

    name: str
    offset: int
    reached: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)


class WebStore:
    """Objects in a dict, served with whichever features and faults a test asks for.

    `faults` is used up one a request: a status, a status with headers, "cut" (hang up in mid-body)
    or "silent". `route` may answer a request itself and return None; else it names the object.
    """

    def __init__(self):
        self.url = ""
        self.objects = {}
        self.ranges = self.lengths = self.etags = self.head = True
        self.compress = False
        self.modified = None  # a time, to send Last-Modified
        self.faults = []
        self.route = lambda handler, name: name
        self.extra_headers = lambda name: {}
        self.received = []  # the headers of each request
        self.requests = []  # method, name, first byte
        self.sent = 0  # bytes of bodies
        self.holds = []
        self.closing = threading.Event()
        self.lock = threading.Lock()
        self._tags = {}

    def put(self, name, data):
        self.objects[name] = data
        return f"{self.url}/{name}"

    def hold(self, name, offset=0):
        self.holds.append(Hold(name, offset))
        return self.holds[-1]

    def count(self, method):
        return sum(request[0] == method for request in self.requests)

    def etag(self, name, data):
        if self._tags.get(name, [None])[0] is not data:
            self._tags[name] = data, f'"{hashlib.md5(data).hexdigest()}"'
        return self._tags[name][1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        store = self.server.store
        name = unquote(urlsplit(self.path).path).lstrip("/")
        wanted = self.headers.get("Range") or self.headers.get("x-ms-range", "")
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted)
        with store.lock:
            store.requests.append((self.command, name, int(asked[1]) if asked else 0))
            store.received.append(self.headers)
            fault = store.faults.pop(0) if store.faults else None
        if fault == "silent":
            self.close_connection = True
            return store.closing.wait()
        if isinstance(fault, tuple):
            return self.answer(fault[0], {**fault[1], "Content-Length": 0})
        if (name := store.route(self, name)) is None:
            return
        if self.command == "HEAD" and not store.head:
            fault = 405
        data = store.objects.get(name)
        headers = {"Content-Type": "application/octet-stream"}
        if data is None and (links := self.links(name)):
            data, headers = links, {"Content-Type": "text/html"}
        if isinstance(fault, int) or data is None:
            return self.answer(fault if isinstance(fault, int) else 404, {"Content-Length": 0})
        headers |= store.extra_headers(name)
        if store.etags:
            headers["ETag"] = store.etag(name, data)
        if store.modified:
            headers["Last-Modified"] = self.date_time_string(store.modified)
        if store.compress:
            data, headers["Content-Encoding"] = gzip.compress(data, 1, mtime=0), "gzip"
        status, start, stop = 200, 0, len(data)
        if asked and store.ranges:
            status, start, stop = 206, int(asked[1]), min(stop, int(asked[2] or stop) + 1)
            if start >= stop:
                return self.answer(416, {"Content-Length": 0})
            total = len(data) if store.lengths else "*"
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{total}"
        if store.lengths:
            headers["Content-Length"] = stop - start
        else:
            headers["Transfer-Encoding"] = "chunked"
        self.answer(status, headers)
        if self.command == "GET":
            self.close_connection |= fault == "cut"
            self.body(name, data, start, (start + stop) // 2 if fault == "cut" else stop)
            if not store.lengths and fault != "cut":
                self.wfile.write(b"0\r\n\r\n")

    do_HEAD = do_POST = do_GET

    def links(self, name):
        prefix = name.rstrip("/") + "/" if name else ""
        below = (n[len(prefix) :] for n in list(self.server.store.objects) if n.startswith(prefix))
        children = {"".join(rest.partition("/")[:2]) for rest in below}
        return "".join(f'<a href="{child}">x</a>' for child in sorted(children)).encode()

    def body(self, name, data, start, stop):
        store = self.server.store
        for at in range(start, stop, PIECE):
            piece = data[at : min(at + PIECE, stop)]
            for hold in store.holds:
                if hold.name == name and at <= hold.offset < at + len(piece):
                    hold.reached.set()
                    hold.release.wait()
            with store.lock:
                store.sent += len(piece)
            self.wfile.write(piece if store.lengths else b"%x\r\n%b\r\n" % (len(piece), piece))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *args):
        """Clients hang up in mid-body."""


@contextmanager
def web_store(tls=None):
    """A `WebStore` on a port of its own. Starting one takes about a millisecond.

    With an SSL context as `tls`, it speaks HTTPS.
    """
    store = WebStore()
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.store, store.url = store, f"http://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            store.url = store.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield store
        finally:
            store.closing.set()
            for hold in store.holds:
                hold.release.set()
            server.shutdown()


@contextmanager
def s3_store():
    """moto's S3 server. It yields the options with which s3fs reaches it."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield {
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "key": "dummy-key",
            "secret": "dummy-secret",
        }
    finally:
        server.stop()


def until(condition, timeout=60):
    """Wait for something that gives no signal of its own."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
