"""Two nodes: two network namespaces joined by a veth pair, each with its own `torchmedic run`."""

import contextlib
import subprocess

import pytest

import hangs
import jobs
from hangs import STOP, Running, codes_at

ADDRESSES = ("10.77.0.1", "10.77.0.2")
HOLD = ["sh", "-c", "echo ready; exec cat"]  # keeps a namespace alive until its input is closed


@pytest.fixture
def nodes(system_tool, monkeypatch):
    """For each node, the command that enters it. The machine's own network is not touched."""
    unshare, nsenter, ip = map(system_tool, ("unshare", "nsenter", "ip"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "link")
    with contextlib.ExitStack() as stack:

        def node(*command):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen([*command, *HOLD], **pipes))
            if not holder.stdout.readline():
                pytest.skip("this machine does not allow user and network namespaces")
            return holder.pid, [nsenter, f"-t{holder.pid}", "-U", "-n", "--preserve-credentials"]

        _, first = node(unshare, "--map-root-user", "--net")
        pid, second = node(*first, unshare, "--net")
        pair = f"link add name link type veth peer name link netns {pid}"
        if jobs.plain(*first, ip, *pair.split()).status:
            pytest.skip("this kernel cannot make a veth pair")
        for inside, address in zip((first, second), ADDRESSES, strict=True):
            for step in (
                f"address add {address}/24 dev link",
                "link set dev link up",
                "link set lo up",
            ):
                subprocess.run([*inside, ip, *step.split()], check=True)
        yield first, second


def start(stack, nodes, commands, flags=STOP):
    hangs.copy_job()
    return [
        stack.enter_context(Running(*command, flags=flags, out=f"node{number}", inside=inside))
        for number, (inside, command) in enumerate(zip(nodes, commands, strict=True))
    ]


def test_each_node_proves_the_deadlock_through_the_store(nodes):
    launcher = ["torchrun", "--nnodes=2", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    commands = [[*launcher, f"--node-rank={number}", "train.py", "early"] for number in (0, 1)]
    with contextlib.ExitStack() as stack:
        running = start(stack, nodes, commands)
        reports = [node.finish() for node in running]
    reports.append(hangs.explained(*(node.log for node in running)))
    assert list(map(codes_at, reports)) == [[("rank-left-early", 1, "the end")]] * 3
    assert all(node.status > 0 for node in running) and hangs.left_behind() == []


def test_without_a_tcp_store_the_merged_log_proves_it(nodes, tmp_path):
    meeting = f"MEET_AT=file://{tmp_path}/store"
    commands = [
        ["env", meeting, f"RANK={rank}", "WORLD_SIZE=2", "python", "train.py", "branch"]
        for rank in (0, 1)
    ]
    with contextlib.ExitStack() as stack:
        running = start(stack, nodes, commands)
        for node in running:
            while not _shows_a_wait(hangs.explained("started\n", node.log)):
                node.wait_for("evidence for")
        merged = hangs.explained(*(node.log for node in running))
        report = running[0].terminate()
    assert codes_at(merged) == [("collective-mismatch", 0, "logging")]
    assert "the job has no TCP store" in report["gaps"][0]


def _shows_a_wait(report):
    """After the first step: a slow start may have been looked at too."""
    return any(each["step"] and "waited" in each["title"] for each in report["findings"])
