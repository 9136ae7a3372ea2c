import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def launch(port):
    """Runs Python with these arguments, with torch.distributed on loopback, and leaves no rank."""

    def run(*arguments):
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        with psutil.Popen(
            [sys.executable, *arguments],
            env=os.environ | loopback,
            stderr=subprocess.PIPE,
            text=True,
        ) as launcher:
            try:
                _, errors = launcher.communicate(timeout=100)
            finally:
                with suppress(psutil.NoSuchProcess):
                    for process in (*launcher.children(recursive=True), launcher):
                        process.kill()
        assert launcher.returncode == 0, errors

    return run
