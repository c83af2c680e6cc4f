"""Each kind of sandbox really runs here, on files in folders that the test made."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

import torchmedic
from torchmedic.experiments import sandbox
from torchmedic.experiments.sandbox import caches
from torchmedic.model.errors import TorchmedicError

PACKAGE = Path(torchmedic.__file__).parent
BOOT = str(PACKAGE / "probe" / "boot")
LIBRARIES_FOLDER = str(Path(psutil.__file__).parent.parent)
KINDS = ["overlay", "landlock"]
USER, TEAM = 54321, 54322  # ids that own nothing on the machine
NO_SUCH_KIND = 77

DRIVER = f"""
import os, subprocess, sys
from torchmedic.experiments import sandbox
chosen = sandbox.best_available()
if chosen.kind != os.environ["TORCHMEDIC_SANDBOX"]:
    print(chosen.limits)
    sys.exit({NO_SUCH_KIND})
with chosen.enclose(sys.argv[1:], os.environ, ["kept"]) as job:
    status = subprocess.run(job.command, env=job.variables).returncode
sys.exit(status)
"""

CARELESS = """
import glob, multiprocessing, os, pathlib, shutil, subprocess, sys, tempfile

def append():
    with open("out/history.csv", "a") as history:
        history.write("!")

with open("train.log", "w") as log:
    print("new", file=log, flush=True)
    assert pathlib.Path("train.log").read_text() == "new\\n"
worker = multiprocessing.get_context("fork").Process(target=append)
worker.start()
worker.join()
with multiprocessing.get_context("fork").Manager() as manager:
    assert manager.list([1])[0] == multiprocessing.Value("i", 1).value
subprocess.run([sys.executable, "-c", "open('out/history.csv', 'a').write('?')"], check=True)
assert open("out/history.csv").read() == "precious!?"
pathlib.Path("out/last.pt").write_text("last")
os.replace("out/last.pt", "out/best.pt")
assert open("out/best.pt").read() == "last"
pathlib.Path("out/step-1/model.safetensors").write_text("first")
os.rename("out/step-1", "out/old")
assert open("out/old/model.safetensors").read() == "first"
shutil.rmtree("out/step-2")
pathlib.Path("out/step-2").mkdir()
assert os.listdir("out/step-2") == []
assert sorted(glob.glob("out/*")) == ["out/best.pt", "out/history.csv", "out/old", "out/step-2"]
os.truncate("out/history.csv", 0)
os.chmod("out/history.csv", 0o400)
(pathlib.Path.home() / "notes").unlink()
tempfile.mkstemp()
subprocess.run(["chmod", "600", "train.log"])
shell = subprocess.run("echo spoiled > train.log && rm -r out", shell=True).returncode
pathlib.Path("kept/result").write_text(f"{os.getuid()} {shell == 0}")
"""

# All that needs torch is one job, and its ranks are forked: each import takes seconds.
LIBRARIES = """
import glob, os, torch, torch._dynamo, torch.distributed as dist
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

def rank():
    dist.init_process_group("gloo")
    total = torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
    dist.all_reduce(total)
    torch.save(total, f"kept/{dist.get_rank()}.pt")
    torch.save(total, "out/best.pt")
    dist.destroy_process_group()
    return total.item()

here = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
torchrun = LaunchConfig(1, 1, 2, run_id="test", start_method="fork", max_restarts=0, **here)
assert elastic_launch(torchrun, rank)() == {0: 4.0, 1: 4.0}

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        with open("out/history.csv", "a") as history:
            history.write(f"{index}")
        return torch.tensor(index)

assert sum(torch.utils.data.DataLoader(Samples(), num_workers=1)) == 6
assert open("out/history.csv").read() == "precious0123"
torch.save(torch.ones(2), "out/last.pt")
os.replace("out/last.pt", "out/best.pt")
assert torch.load("out/best.pt", mmap=True).sum() == 2

from safetensors.torch import load_file, save_file
save_file({"w": torch.ones(3)}, "out/step-1/model.safetensors")
os.rename("out/step-1", "out/old")
assert load_file("out/old/model.safetensors")["w"].sum() == 3

from huggingface_hub import constants, hf_hub_download
assert constants.HF_HUB_OFFLINE
assert open(hf_hub_download("me/tiny", "config.json")).read() == "cached"

import transformers
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}
arguments = transformers.TrainingArguments(
    "out", max_steps=2, save_steps=1, save_total_limit=1, push_to_hub=True, use_cpu=True
)
transformers.Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 8).train()
print(glob.glob("out/checkpoint-*"))
"""

# Prints what it sees, to compare a sandboxed run with a plain one.
FILE_TOUR = """
import os, pathlib, pickle, shutil, zipfile
steps = '''
os.mkdir("out")
open("missing/file", "w")
open("train.log", "x")
os.rmdir("out")
os.unlink("out")
os.rename("out/step-1", "out/step-2")
os.rename("out", "out/inside")
os.rename("missing", "train.log")
os.rename("train.log", "train.log")
os.symlink("step-1", "out/latest")
open("out/latest/model.safetensors", "r+").write("PRE")
os.link("train.log", "second.log")
shutil.copytree("out", "backup", symlinks=True)
shutil.move("out/last.pt", "backup/step-2")
pathlib.Path("backup/best.pt").touch()
shutil.rmtree("out/step-2")
open("out/step-2/optimizer.pt")
os.makedirs("out/step-2/a/b")
os.chdir("out/step-2/a")
open("../../../here", "w").write(open("../../../train.log").read())
os.chdir("../../..")
os.rename("backup", "out/step-2/backup")
zipfile.ZipFile("out/best.pt", "w").close()
print(sorted(os.listdir(b"out")), pickle.loads(pickle.dumps(open)) is open)
'''
for step in steps.strip().splitlines():
    try:
        exec(step)
    except OSError as error:
        print(step, error.errno)
for path in sorted(pathlib.Path().rglob("*")):
    print(path, path.is_symlink(), path.is_file() and path.read_bytes())
"""


@dataclass
class Project:
    """A home folder with a training project in it, and the user who works there."""

    top: Path
    python: str = sys.executable
    identity: dict = field(default_factory=dict)
    path: str = BOOT

    def __post_init__(self):
        self.home = self.top / "home"
        self.folder = self.home / "my, project: é\\1"
        files = "train.log out/history.csv out/last.pt out/best.pt out/step-1/model.safetensors"
        for name in (*files.split(), "out/step-2/optimizer.pt", "../notes"):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text("precious")
        (self.folder / "kept").mkdir()
        (self.top / "tmp").mkdir()

    def files(self):
        paths = [path for path in self.home.rglob("*") if "kept" not in path.parts]
        return {path: path.is_file() and (path.read_bytes(), path.stat().st_mode) for path in paths}

    def run(self, kind, *command, before=()):
        """Runs it enclosed, and checks that nothing but `kept` has changed."""
        variables = {"HOME": str(self.home), "TMPDIR": str(self.top / "tmp"), "USER": "trainer"}
        files = self.files()
        done = subprocess.run(
            [*before, self.python, "-c", DRIVER, *command],
            cwd=self.folder,
            env={**os.environ, **variables, "PYTHONPATH": self.path, sandbox.CHOICE: kind},
            capture_output=True,
            text=True,
            **self.identity,
        )
        if done.returncode == NO_SUCH_KIND:
            pytest.skip(done.stdout.strip())
        assert self.files() == files
        assert not list((self.top / "tmp").iterdir())
        assert done.returncode == 0, done.stderr
        return done.stdout

    def script(self, kind, source, **options):
        return self.run(kind, self.python, "-c", textwrap.dedent(source), **options)


@pytest.fixture
def project():
    # Not tmp_path: another user cannot enter it, and its name is too long for a socket.
    with tempfile.TemporaryDirectory() as top:
        yield Project(Path(top))


@pytest.fixture
def unprivileged(project):
    if os.name != "posix" or os.geteuid() != 0:
        pytest.skip("only root can act as another user; the other tests ran unprivileged")
    copy = shutil.copytree(PACKAGE, project.top / "lib" / "torchmedic")
    project.path = f"{copy / 'probe' / 'boot'}:{copy.parent}:{LIBRARIES_FOLDER}"
    project.identity = {"user": USER, "group": USER, "extra_groups": [TEAM]}
    for path in (project.top, *project.top.rglob("*")):
        os.chown(path, USER, USER)
    check = f"import sys, os; assert sys.version_info[:2] == {sys.version_info[:2]}"
    check += f"; os.listdir({LIBRARIES_FOLDER!r})"
    for project.python in (sys.executable, "/usr/bin/python3"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([project.python, "-c", check], check=True, cwd="/", **project.identity)
            return project
    return pytest.skip("another user cannot run this Python environment")


@pytest.fixture(params=KINDS)
def available(request, monkeypatch):
    monkeypatch.setenv(sandbox.CHOICE, request.param)
    chosen = sandbox.best_available()
    if chosen.kind != request.param:
        pytest.skip(chosen.limits)
    return chosen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("who", ["project", "unprivileged"])
def test_a_careless_script_goes_on_and_destroys_nothing(request, kind, who):
    project = request.getfixturevalue(who)
    project.script(kind, CARELESS)
    uid = project.identity.get("user", os.getuid())
    assert (project.folder / "kept" / "result").read_text() == f"{uid} {kind == 'overlay'}"


@pytest.mark.parametrize("kind", KINDS)
def test_files_behave_as_they_do_outside(project, kind):
    inside = project.script(kind, FILE_TOUR)
    outside = subprocess.check_output([sys.executable, "-c", FILE_TOUR], cwd=project.folder)
    assert inside == outside.decode()


def test_a_folder_shared_with_a_team_takes_writes(unprivileged):
    for path in (unprivileged.folder, *unprivileged.folder.rglob("*")):
        os.chown(path, 0, TEAM)
        path.chmod(0o2770 if path.is_dir() else 0o660)
    script = "echo ' too' >> train.log && rm -r out/step-2 && touch out/new && cat train.log"
    assert unprivileged.run("overlay", "sh", "-c", script) == "precious too\n"


@pytest.mark.parametrize("kind", KINDS)
def test_root_still_reads_another_users_private_files(unprivileged, kind):
    unprivileged.identity = {}
    (unprivileged.folder / "train.log").chmod(0o600)
    assert unprivileged.run(kind, "cat", "train.log") == "precious"


def test_nested_and_refused_mounts_are_protected(project, system_tool):
    unshare = [system_tool("unshare"), "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system allows no user namespace")
    (project.folder / "a disk").mkdir()
    for number in range(600):  # neighbours enough to use up the overlays, from either end
        for side in "az":
            (project.top / f"{side}{number}").mkdir()
    # Overlays stack two deep, so the sandbox cannot put a third on `deep`.
    mounted = """
        set -e; mount -t tmpfs none "a disk"; cd "a disk"
        mkdir -p inner/nested deep l u1 w1 u2 w2 inner/first; mount -t tmpfs none inner/nested
        for folder in . inner/nested l; do echo precious > $folder/file; done
        mount -t overlay -o lowerdir=l,upperdir=u1,workdir=w1 none inner/first || exit 77
        mount -t overlay -o lowerdir=inner/first,upperdir=u2,workdir=w2 none deep
        cd ..; "$@"; cd "a disk"; cat file inner/nested/file inner/first/file deep/file
    """
    script = """
        import errno, os
        os.remove("train.log")
        for folder in (".", "inner/nested", "inner/first", "deep"):
            try:
                open(f"a disk/{folder}/file", "w").write("spoiled")
                print("written")
            except OSError as error:
                print(errno.errorcode[error.errno], open(f"a disk/{folder}/file").read())
    """
    printed = project.script("overlay", script, before=[*unshare, "sh", "-c", mounted, "sh"])
    assert printed.split() == [*["written"] * 3, "EROFS", *["precious"] * 5]


def test_a_project_that_takes_no_overlay_gets_the_next_kind(system_tool, monkeypatch):
    unshare = [system_tool("unshare"), "--user", "--map-root-user", "--mount"]
    monkeypatch.setenv(sandbox.CHOICE, "landlock")
    if subprocess.run([*unshare, "true"]).returncode or sandbox.best_available().kind == "none":
        pytest.skip("this system does not have both kinds")
    mounted = """
        set -e; mkdir disk; mount -t tmpfs none disk; cd disk; mkdir l u1 w1 u2 w2 first deep
        mount -t overlay -o lowerdir=l,upperdir=u1,workdir=w1 none first
        mount -t overlay -o lowerdir=first,upperdir=u2,workdir=w2 none deep
        cd deep; TORCHMEDIC_SANDBOX= "$@"; TORCHMEDIC_SANDBOX=overlay "$@"; ls -A
    """
    choose = "from torchmedic.experiments import sandbox; print(sandbox.best_available())"
    command = [*unshare, "sh", "-c", mounted, "sh", sys.executable, "-c", choose]
    chosen, only_overlay = subprocess.check_output(command, text=True).splitlines()
    assert "kind='landlock'" in chosen
    assert "cannot write to it" in only_overlay


def test_a_download_cache_takes_new_files_and_keeps_its_old_ones(available, tmp_path):
    hub = tmp_path / "hub"
    hub.mkdir()
    (hub / "weights").write_text("precious")
    script = 'cd "$HF_HUB_CACHE"; echo > weights; echo x > new; cat new; mv new weights; rm -f *'
    variables = {**os.environ, "HF_HUB_CACHE": str(hub)}
    with available.enclose(["sh", "-c", script], variables, []) as job:
        assert subprocess.run(job.command, env=job.variables, capture_output=True).stdout == b"x\n"
    assert {path.name: path.read_text() for path in hub.iterdir()} == {"weights": "precious"}


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_workers_checkpoints_the_hubs_cache_and_a_trainer_work(project, kind, monkeypatch):
    model, revision = project.home / "hub" / "models--me--tiny", "a" * 40
    monkeypatch.setenv("HF_HUB_CACHE", str(model.parent))
    files = {
        model / "refs" / "main": revision,
        model / "snapshots" / revision / "config.json": "cached",
        project.folder / "out" / "checkpoint-40" / "model.safetensors": "precious",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    assert project.script(kind, LIBRARIES).endswith("['out/checkpoint-2']\n")
    assert sorted(os.listdir(project.folder / "kept")) == ["0.pt", "1.pt"]


def test_the_process_is_the_jobs_own(available):
    command = ["sh", "-c", "echo $$ ${LC_CTYPE-unset}; kill -PIPE $$"]
    with available.enclose(command, {"PATH": os.defpath}, []) as job:
        shell = subprocess.Popen(job.command, env=job.variables, stdout=subprocess.PIPE, text=True)
        assert shell.communicate()[0] == f"{shell.pid} unset\n"
    assert shell.returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("program", "writable", "status", "message"),
    [
        ("echo", ["missing"], 125, "the job was not started"),
        ("./missing", [], 127, "./missing: No such file"),
    ],
)
def test_a_job_that_cannot_start_says_why(available, program, writable, status, message):
    with available.enclose([program, "started"], os.environ, writable) as job:
        done = subprocess.run(job.command, env=job.variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_without_a_sandbox_trackers_are_still_off():
    given = {"WANDB_MODE": "online", "MLFLOW_RUN_ID": "7", "MINE": "1"}
    with sandbox.NONE.enclose(["train"], given, []) as job:
        assert job.command == ["train"]
        variables = job.variables
        scratch = Path(variables["TRACKIO_DIR"]).parent
        assert scratch.is_dir()
    assert not scratch.exists()
    assert variables.items() >= {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}.items()
    assert variables["MLFLOW_TRACKING_URI"].startswith(scratch.as_uri())
    assert variables["MINE"] == "1"
    assert "MLFLOW_RUN_ID" not in variables


def test_a_cache_variable_does_not_open_the_project(tmp_path):
    (tmp_path / "triton").mkdir()
    variables = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "HF_HUB_CACHE": "."}
    assert caches.folders({**variables, "TRITON_CACHE_DIR": "triton"}) == [str(tmp_path / "triton")]


def test_the_reason_for_having_no_sandbox_is_given(monkeypatch):
    monkeypatch.setenv(sandbox.CHOICE, "none")
    assert sandbox.CHOICE in sandbox.best_available().limits
    monkeypatch.setenv(sandbox.CHOICE, "overlai")
    with pytest.raises(TorchmedicError, match="the nearest is 'overlay'"):
        sandbox.best_available()
    monkeypatch.delenv(sandbox.CHOICE)
    monkeypatch.setattr(sys, "platform", "darwin")
    chosen = sandbox.best_available()
    assert (chosen.kind, "needs Linux" in chosen.limits) == ("none", True)
