"""Has the warm server run this process's script, and relays its signals and exit status."""

import os
import sys

IMPORT_TORCH = {"torch", "transformers", "lightning"}
READ_DURING_IMPORT = ("TORCH_LOGS", "TORCH_SHOW_CPP_STACKTRACES")


def hand_over(address):
    """Returns only if this process has to run its script itself."""
    if _can_be_forked():
        _run_in_fork(address)


def _can_be_forked():
    """Whether this is `python [-u] FILE`, for a file that imports torch."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options not in ([], ["-u"]) or not os.path.isfile(sys.argv[0]):
        return False
    has_more_streams = len(os.listdir("/proc/self/fd")) > 4  # the listing opens one
    if has_more_streams or any(name in os.environ for name in READ_DURING_IMPORT):
        return False
    if '"landlock"' in os.environ.get("TORCHMEDIC_SANDBOX_PLAN", ""):  # no fork can join that
        return False
    with open(sys.argv[0], errors="replace") as script:
        lines = [line.replace(".", " ").replace(",", " ").split() for line in script]
    return any("import" in words and IMPORT_TORCH.intersection(words) for words in lines)


def _run_in_fork(address):
    import contextlib
    import marshal
    import signal
    import socket

    request = {
        "pid": os.getpid(),
        "environ": dict(os.environ),
        "cwd": os.getcwd(),
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "path": sys.path,
        "unbuffered": sys.stdout.write_through,
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
    pid = int(server.recv(32))

    def relay(number, _frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], relay)
    status = int(server.recv(32))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
