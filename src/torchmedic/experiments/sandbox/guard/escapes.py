"""Recognises a job that would have its tasks started by a daemon or on another machine."""

from __future__ import annotations

import errno
import os
import re

import psutil

from torchmedic.experiments.sandbox.guard.calls import Denied, Syscall
from torchmedic.probe.redirect import escape_refusal

# mpirun, deepspeed and submitit reach other machines through one of these.
_LAUNCHERS = """
    srun sbatch salloc qsub qrsh pbsdsh bsub blaunch jsrun aprun condor_submit
    ssh rsh pdsh pssh parallel-ssh clush
    docker docker-compose podman nerdctl kubectl systemd-run tmux screen at
"""
_INFO_ONLY = (["--version"], ["-V"], ["--help"], ["version"])
_COPY_OVER_SSH = ("git", "git-lfs", "rsync", "scp", "sftp")
_DAEMON_SOCKETS = {
    "docker.sock": "Docker",
    "podman.sock": "Podman",
    "containerd.sock": "containerd",
    "raylet": "a running Ray cluster",
}
_RAY_REMOTE = r"(?:^|/)ray (?:job submit|submit|exec|up|attach)\b"
_SEVERAL_MACHINES = r" (--(?:nnodes|num[-_]machines)[= ](?:[2-9]|[1-9]\d+))\b"


def check_program(call: Syscall, network: bool) -> None:
    path = call.absolute(call.string(call.arguments[0]))
    if not call.sees(path):  # a search of PATH tries each folder
        return
    name, arguments = os.path.basename(path), call.strings(call.arguments[1])[1:]
    line = " ".join([name, *arguments])
    if name in _LAUNCHERS.split() and arguments not in _INFO_ONLY and not _is_ssh_copy(call, name):
        raise Denied(errno.EPERM, refusal=escape_refusal(f"`{name}`"))
    if re.search(_RAY_REMOTE, line):
        raise Denied(errno.EPERM, refusal=escape_refusal(_DAEMON_SOCKETS["raylet"]))
    if not network and (flag := re.search(_SEVERAL_MACHINES, line)):
        why = f"the job needs the network to meet its other machines (`{flag[1]}`)"
        raise Denied(errno.EPERM, refusal=f"{why}. Pass --network to allow that")


def check_socket(path: str) -> None:
    if daemon := _DAEMON_SOCKETS.get(os.path.basename(path)):
        raise Denied(errno.ECONNREFUSED, refusal=escape_refusal(daemon))


def _is_ssh_copy(call: Syscall, name: str) -> bool:
    """Whether this is ssh copying files, which starts no task and only uses the network."""
    return name == "ssh" and psutil.Process(call.pid).name() in _COPY_OVER_SSH
