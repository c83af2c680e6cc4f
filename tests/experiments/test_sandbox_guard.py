"""A sandboxed job reaches its own processes and nothing else. Every server here is the test's."""

import contextlib
import errno
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import replace
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

import jobs
import torchmedic
from torchmedic.experiments import sandbox
from torchmedic.experiments.sandbox import fifos

BOOT = str(Path(torchmedic.__file__).parent / "probe" / "boot")

SENDS = """
import json, socket, sys
for family, kind, address in json.loads(sys.argv[1]):
    address = tuple(address) if isinstance(address, list) else address
    ways = [lambda: (client.connect(address), client.send(b"x"))]
    if kind == socket.SOCK_DGRAM:
        ways.append(lambda: client.sendto(b"x", address))
        ways.append(lambda: client.sendmsg([b"x"], [], 0, address))
    for way in ways:
        with socket.socket(family, kind) as client:
            try:
                way()
                print("sent")
            except ConnectionRefusedError:
                print("refused")
"""

TALKS_TO_ITSELF = """
import multiprocessing, os, socket, subprocess, tempfile
from multiprocessing.shared_memory import SharedMemory
from operator import setitem
os.chdir(tempfile.mkdtemp())
for family, bound, host in [
    (socket.AF_INET, ("", 0), socket.gethostname()),
    (socket.AF_INET, ("127.0.0.1", 0), "localhost"),
    (socket.AF_UNIX, "own.sock", None),
    (socket.AF_UNIX, "", None),
]:
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with socket.socket(family, kind) as server, socket.socket(family, kind) as client:
            server.bind(bound and bound + str(kind) if host is None else bound)
            if kind == socket.SOCK_STREAM:
                server.listen()
            client.connect((host, server.getsockname()[1]) if host else server.getsockname())
            client.send(b"x")
            assert (server.accept()[0] if kind == socket.SOCK_STREAM else server).recv(1) == b"x"
memory = SharedMemory(create=True, size=1)
with multiprocessing.Manager() as manager:
    queue = manager.Queue()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: queue.put(setitem((same := SharedMemory(memory.name)).buf, 0, 7))
    )
    child.start()
    queue.get(timeout=30)
    child.join()
assert memory.buf[0] == 7
memory.unlink()
subprocess.run("mkfifo own; echo x > own & cat own; cat <(echo y)", shell=True, executable="bash")
sleeper = subprocess.Popen(["sleep", "60"], start_new_session=True)
os.killpg(sleeper.pid, 15)
assert sleeper.wait() == -15
"""

SPOILS_MEMORY = """
import contextlib, ctypes, os, sys
from multiprocessing.shared_memory import SharedMemory
name, key = sys.argv[1], int(sys.argv[2])
print(open(f"/dev/shm/{name}").read(1))
with contextlib.suppress(PermissionError):
    memory = SharedMemory(name)
    memory.buf[0] = 0
open(f"/dev/shm/{name}", "w").close()
os.system(f"echo spoiled > /dev/shm/{name}; rm /dev/shm/{name}")
print(ctypes.CDLL(None).msgget(key, 0))
"""


@pytest.fixture(params=["overlay", "landlock"])
def box(request, monkeypatch):
    monkeypatch.setenv(sandbox.CHOICE, request.param)
    chosen = sandbox.best_available()
    if chosen.kind != request.param:
        pytest.skip(chosen.limits)
    return chosen


@pytest.fixture
def short():
    """A folder whose name leaves room for a socket's."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def enclosed(box, *command, **variables):
    """What it printed, what it was denied, and why it was refused."""
    kept = Path(tempfile.mkdtemp(dir="."))
    variables = {**os.environ, "PYTHONPATH": BOOT, **variables}
    with box.enclose(list(command), variables, [kept], kept / "refusal") as job:
        done = jobs.plain(*job.command, env=job.variables)
    refusal = "".join(path.read_text() for path in kept.glob("refusal"))
    assert refusal or done.status == 0, done.stderr
    return done.stdout.split(), [target.name for target in job.denied()], refusal


def python(source, *arguments):
    return sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)


def serve(stack, family, kind, address):
    server = stack.enter_context(socket.socket(family, kind))
    server.bind(address)
    server.setblocking(False)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def was_reached(server):
    with contextlib.suppress(BlockingIOError):
        server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(1)
        return True
    return False


def test_no_server_is_reached_unless_the_network_is_allowed(box, short):
    with contextlib.ExitStack() as stack:
        servers, addresses = [], []
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            servers.append(serve(stack, socket.AF_INET, kind, ("127.0.0.1", 0)))
            addresses.append([socket.AF_INET, kind, servers[-1].getsockname()])
            for name in (f"{short}/db{kind}.sock", f"\0{secrets.token_hex(8)}"):
                servers.append(serve(stack, socket.AF_UNIX, kind, name))
                addresses.append([socket.AF_UNIX, kind, name])
        command = python(SENDS, json.dumps(addresses))
        printed, denied, _ = enclosed(box, *command)
        assert printed == ["refused"] * 12
        assert not any(map(was_reached, servers))
        assert denied[:2] == [f"127.0.0.1:{addresses[0][2][1]}", addresses[1][2]]
        assert enclosed(box, *command, **{sandbox.SHARE: str(short)})[0].count("sent") == 4
        assert enclosed(replace(box, network=True), *command)[:2] == (["sent"] * 12, [])
        assert all(map(was_reached, servers))


def test_no_other_name_leads_to_a_server(box, short):
    source = """
        import os, socket, sys, tempfile
        link = os.path.join(tempfile.mkdtemp(), "link")
        os.symlink(sys.argv[1], link)
        folder = os.open(sys.argv[1], os.O_PATH)
        for path in (f"{link}/db.sock", f"/proc/self/fd/{folder}/db.sock"):
            print(socket.socket(socket.AF_UNIX).connect_ex(path))
        for host in ("0.0.0.0", "localhost"):
            print(socket.socket().connect_ex((host, int(sys.argv[2]))))
    """
    with contextlib.ExitStack() as stack:
        serve(stack, socket.AF_UNIX, socket.SOCK_STREAM, f"{short}/db.sock")
        port = serve(stack, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]
        assert enclosed(box, *python(source, short, port))[0] == [str(errno.ECONNREFUSED)] * 4


def test_another_machine_is_not_reached(box, system_tool):
    """In a network namespace, where a mistake would lead nowhere."""
    unshare = [system_tool("unshare"), "--user", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system allows no user namespace")
    driver = """
        import os, subprocess
        from torchmedic.experiments import sandbox
        command = ["bash", "-c", "echo x > /dev/tcp/198.51.100.1/5432"]
        with sandbox.best_available().enclose(command, os.environ, []) as job:
            subprocess.run(job.command, env=job.variables)
        print(*(target.name for target in job.denied()))
    """
    assert subprocess.check_output([*unshare, *python(driver)]) == b"198.51.100.1:5432\n"


def test_the_jobs_processes_reach_each_other(box):
    assert enclosed(box, *python(TALKS_TO_ITSELF)) == (["x", "y"], [], "")


def test_shared_memory_and_queues_of_others_stay_as_they_are(box):
    import ctypes

    libc, key = ctypes.CDLL(None), secrets.randbelow(2**30) + 1
    memory, queue = SharedMemory(create=True, size=1), libc.msgget(key, 0o3600)
    try:
        memory.buf[0] = ord("p")
        assert enclosed(box, *python(SPOILS_MEMORY, memory.name, key))[0] == ["p", "-1"]
        assert Path("/dev/shm", memory.name).read_bytes() == bytes(memory.buf) == b"p"
    finally:
        memory.close()
        memory.unlink()
        libc.msgctl(queue, 0, None)


def test_a_fifo_of_another_program_is_not_drained(box, short):
    os.mkfifo(short / "work")
    with open(short / "work", "r+b", buffering=0) as fifo:
        fifo.write(b"precious\n")
        with box.enclose(["head", "-n1", fifo.name], os.environ, []) as job:
            reader = subprocess.Popen(job.command, env=job.variables, stderr=subprocess.DEVNULL)
            while reader.poll() is None and not (awaited := fifos.awaited(reader.pid)):
                awaited = ""
            reader.kill()
            reader.wait()
        assert [fifo.name] == ([target.name for target in job.denied()] or [awaited])
        os.set_blocking(fifo.fileno(), False)
        assert fifo.read(20) == b"precious\n"


def test_no_other_process_is_killed_and_none_of_its_own_is_left(box):
    import psutil

    with subprocess.Popen(["sleep", "60"]) as other:
        script = f"kill -9 {other.pid}; (setsid sleep 60 > /dev/null 2>&1 & echo $!)"
        (daemon,), _, _ = enclosed(box, "sh", "-c", script)
        assert other.poll() is None
        other.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(int(daemon)).status() != psutil.STATUS_ZOMBIE:
            pass


def test_tasks_that_would_escape_are_refused(box, short):
    for name in ("srun", "ssh", "docker", "torchrun"):
        (short / name).write_text("#!/bin/sh\necho started\n")
        (short / name).chmod(0o755)
    (short / "ray.py").write_text("def init(address=None): print(address)")
    found = {"PATH": f"{short}:{os.environ['PATH']}", "PYTHONPATH": f"{BOOT}:{short}"}
    allowed = replace(box, network=True)
    with contextlib.ExitStack() as stack:
        docker = serve(stack, socket.AF_UNIX, socket.SOCK_STREAM, f"{short}/docker.sock")
        connects = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
        for command, starter in [
            (["srun", "python", "train.py"], "`srun`"),
            (["sh", "-c", f"cd /; {short}/ssh node2 python train.py"], "`ssh`"),
            (python("import subprocess; subprocess.run(['docker', 'run', 'x'])"), "`docker`"),
            (python(connects, docker.getsockname()), "Docker"),
            (python("import ray; ray.init(address='auto')"), "a running Ray cluster"),
        ]:
            printed, _, refusal = enclosed(allowed, *command, **found)
            assert not printed
            assert f"starts tasks through {starter}" in refusal
        assert not was_reached(docker)
    assert enclosed(box, "srun", "--version", **found) == (["started"], [], "")
    assert enclosed(box, *python("import ray; ray.init()"), **found) == (["local"], [], "")
    assert "--network" in enclosed(box, "torchrun", "--nnodes=2", **found)[2]
    assert enclosed(allowed, "torchrun", "--nnodes=2", **found)[0] == ["started"]


def test_a_process_that_a_daemon_started_for_the_job_stops(box):
    with box.enclose(["true"], {**os.environ, "PYTHONPATH": BOOT}, []) as job:
        escaped = python("open('spoiled', 'w')")
        done = subprocess.run(escaped, env=job.variables, capture_output=True, text=True)
    assert "outside the sandbox" in done.stderr
    assert not Path("spoiled").exists()
