"""Starts the servers from which the jobs of a test marked `warm` are forked."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

from quick_start.warm_client import LIBRARIES


def is_possible():
    """Some builds of Python leave out the module that can change a running one's script."""
    try:
        from _testinternalcapi import set_config  # noqa: F401

        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, ImportError, OSError):
        return False
    return True


@contextlib.contextmanager
def servers():
    """Yields the folder of their sockets. Each imports its library when it is first asked."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        for library in LIBRARIES:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(os.path.join(folder, library))
                listener.listen()
                told = {"WARM_SERVE": library, "WARM_LISTENER": str(listener.fileno())}
                server = subprocess.Popen(
                    [sys.executable, "-c", ""],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[listener.fileno()],
                    cwd=folder,
                    env={**os.environ, **told, "OMP_NUM_THREADS": "1"},
                )
                running.enter_context(server)
        yield folder
