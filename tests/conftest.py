import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import warm

pytest.register_assert_rewrite("jobs", "known_cases")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background command with SIGINT ignored, and the jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _temporary_folder():
    """torchrun and killed jobs leave folders behind. The path is short, for sockets' sake."""
    folder = tempfile.mkdtemp()
    os.chmod(folder, 0o1777)  # some jobs run as another user
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path, tmp_path_factory):
    """Each test works in an empty folder, and torchmedic's own errors are not swallowed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TORCHMEDIC_STRICT", "1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for name in ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "TORCHMEDIC_DISABLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def _warm_server():
    with warm.server() as variables:
        yield variables


@pytest.fixture(autouse=True)
def _warm_start(request, monkeypatch):
    marked = request.node.get_closest_marker
    wanted = marked("warm") and not (marked("cold") or request.config.getoption("--cold"))
    if wanted and warm.is_possible():
        for name, value in request.getfixturevalue("_warm_server").items():
            monkeypatch.setenv(name, value)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="let every job import torch itself")
    parser.addoption(
        "--require-tools",
        action="store_true",
        help="fail, not skip, where a system tool is missing",
    )


@pytest.fixture
def system_tool(request):
    """Returns a program's path, or skips the test with the reason."""

    def find(name):
        if path := shutil.which(name):
            return path
        give_up = pytest.fail if request.config.getoption("--require-tools") else pytest.skip
        return give_up(f"{name} is not installed")

    return find
