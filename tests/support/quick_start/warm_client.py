"""Has a server run this process's script, and stands in for it: same streams, signals and end."""

import os
import sys

LIBRARIES = ("lightning", "transformers", "torch")  # a server each; the first that a script names
NEED_A_FRESH_START = ("TORCH_LOGS", "TORCH_SHOW_CPP_STACKTRACES")  # they act during the import


def hand_over(folder):
    """Returns only if this process has to run its script itself."""
    if library := _library():
        _stand_in(os.path.join(folder, library))


def _library():
    """None unless this is `python [-u] FILE`, for a file that imports one of the libraries."""
    before = sys.orig_argv[1 : -len(sys.argv)]
    if before not in ([], ["-u"]) or not os.path.isfile(sys.argv[0]):
        return None
    has_more_streams = len(os.listdir("/proc/self/fd")) > 4  # the listing opens one
    if has_more_streams or any(name in os.environ for name in NEED_A_FRESH_START):
        return None
    if '"landlock"' in os.environ.get("TORCHMEDIC_SANDBOX_PLAN", ""):  # no fork can join that
        return None
    with open(sys.argv[0], errors="replace") as script:
        lines = [line.replace(".", " ").replace(",", " ").split() for line in script]
    imported = {word for words in lines if "import" in words for word in words}
    return next((name for name in LIBRARIES if name in imported), None)


def _stand_in(address):
    import contextlib
    import marshal
    import signal
    import socket

    probe = [each for each in sys.meta_path if hasattr(each, "torchmedic_probe")]
    request = {
        "pid": os.getpid(),
        "environ": dict(os.environ),
        "cwd": os.getcwd(),
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "path": sys.path,
        "unbuffered": sys.stdout.write_through,
        "boot": probe[0].start.__code__.co_filename if probe else None,
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
    pid = int(server.recv(32))

    def pass_on(number, _frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], pass_on)
    status = int(server.recv(32))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
