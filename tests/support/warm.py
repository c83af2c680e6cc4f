"""Starts the server from which the jobs of a test marked `warm` are forked."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

STARTUP = str(Path(__file__).with_name("warm_start"))


def is_possible():
    """Some builds of Python leave out the module that can change a running one's script."""
    try:
        from _testinternalcapi import set_config  # noqa: F401

        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, ImportError, OSError):
        return False
    return True


@contextlib.contextmanager
def server():
    """Yields the environment variables with which a job is handed to it."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            variables = {"PYTHONPATH": STARTUP, "WARM_LISTENER": str(listener.fileno())}
            process = subprocess.Popen(
                [sys.executable, "-c", ""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                cwd=folder,
                env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},
            )
        with process:
            yield {
                "PYTHONPATH": STARTUP,
                "WARM_SERVER": address,
                "TORCHMEDIC_SANDBOX_SHARE": folder,
            }
