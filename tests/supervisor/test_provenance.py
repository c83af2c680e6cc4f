"""What a record says ran. Most jobs here import no torch: the record must not depend on it."""

import json
import lzma
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jobs
from torchmedic.analysis.changes import changes
from torchmedic.analysis.edits import restored
from torchmedic.diagnosis.provenance import read_provenance
from torchmedic.experiments.consent import trusted_launch
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.user import User
from torchmedic.reports.redaction import redacted_source
from torchmedic.sources.run_folder import latest_record
from torchmedic.supervisor.provenance.checksums import WHOLE_BYTES, Checksums
from torchmedic.supervisor.provenance.git import commit_of
from torchmedic.supervisor.record import begin
from torchmedic.supervisor.signature import state_folder

TOKEN = "hf_" + "Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4z"


def recorded(*arguments):
    result = jobs.watched(sys.executable, "train.py", *arguments)
    return read_provenance(latest_record(Path("out"))), result


def install(name, top, version):
    site = Path("env/site-packages")
    for old in site.glob("*-info"):
        old.rename(site / f"{name}-{version}.dist-info")
    (site / f"{name}-{version}.dist-info").mkdir(parents=True, exist_ok=True)
    (site / f"{name}-{version}.dist-info" / "RECORD").write_text(f"{top}.py,,\n")
    (site / f"{top}.py").write_text("")
    return str(site.absolute())


def test_a_job_that_fails_at_an_import_has_its_files_and_versions(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install("Py_Acme", "acme", "1.0"))
    Path("nets").mkdir()
    Path("config.yaml").write_text("rate: 0.1\n")
    Path("rows.csv").write_text("1,2\n" * 1000)
    jobs.script("width = 8\n", "nets/small.py")
    jobs.script("never = 1\n", "unused.py")
    jobs.script("""\
        import pathlib, acme
        pathlib.Path("config.yaml").read_text()
        open("rows.csv").close()
        open("log.txt", "w").close()
        from nets import small
        """)
    old, _ = recorded("--rate", "1")
    assert old.texts.keys() == {"train.py", "nets/small.py", "config.yaml"}
    assert {name: file.opened.line for name, file in old.manifest.data.items()} == {"rows.csv": 3}

    install("Py_Acme", "acme", "1.1")
    jobs.script("width = 8\ndepth = (\n", "nets/small.py")
    Path("rows.csv").write_text("1,2\n" * 999 + "1,3\n")
    new, result = recorded("--rate", "2")
    assert "SyntaxError" in result.stderr
    assert [change.text for change in changes(old, new)] == [
        "py-acme 1.0 -> 1.1",
        "nets/small.py:2 edited",
        "--rate 1 -> 2",
        "rows.csv changed, with the same size",
    ]


def test_the_text_that_ran_outlasts_an_edit_and_a_kill():
    jobs.script("rate = 1\n", "settings.py")
    text = Path(jobs.script("import settings\ninput()\n")).read_text()
    with jobs.started(sys.executable, "train.py") as job:
        deadline, record = time.monotonic() + jobs.SECONDS, Path("out/record-1")
        while len(read_provenance(record).texts) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        jobs.script("rate = 22\n", "settings.py")
        os.killpg(job.pid, signal.SIGKILL)
    assert read_provenance(record).texts == {"train.py": text, "settings.py": "rate = 1\n"}


def test_a_text_that_did_not_run_is_never_stored():
    jobs.script("open(__file__, 'w').write('other = 1')\n", "rewrites.py")
    text = Path(jobs.script("open(__file__, 'w').write('pass')\nimport rewrites\n")).read_text()
    found, _ = recorded()
    assert found.texts["train.py"] == text
    assert found.texts.get("rewrites.py") != "other = 1" and "rewrites.py" in found.manifest.sources


def test_no_secret_is_stored_and_a_changed_one_is_only_named():
    Path(".env").write_text("KEY=dotenv-value-1\n")
    Path("credentials.json").write_text('{"id": "credentials-value-1"}')
    Path("login.txt").write_text("weakword")
    Path("config.yaml").write_text(
        "db:\n  password: yamlword\nkey: |\n  -----BEGIN PRIVATE KEY-----\n  PemBody\n"
        "  -----END PRIVATE KEY-----\nrate: 1\n"
    )
    jobs.script("value = 'module-value-1'\n", "my_secrets.py")
    source = f"""\
import argparse, my_secrets
login = "{TOKEN}"
argparse.ArgumentParser().add_argument("--api-key", type=str, default="optionword")
for name in (".env", "credentials.json", "login.txt", "config.yaml"):
    open(name).close()
"""
    jobs.script(source)
    old, _ = recorded("--password", "first-word")
    stored = lzma.decompress(Path("out/record-1/sources.json.xz").read_bytes()).decode()
    stored += Path("out/record-1/provenance.json").read_text()
    for secret in (TOKEN, "-value-1", "yamlword", "PemBody", "optionword"):
        assert secret not in stored
    assert old.manifest.data.keys() == {"login.txt"}
    assert old.manifest.data["login.txt"].checksum.method.startswith("key-")
    assert old.texts["config.yaml"].splitlines()[6] == "rate: 1"
    assert restored(old.texts["train.py"], "import os\n" + source) == source

    jobs.script(source.replace("Ab3d", "Zz9z"))
    new, _ = recorded("--password", "second-word")
    assert [change.text for change in changes(old, new)] == ["train.py edited, in a redacted value"]


def test_a_secret_argument_is_in_no_file_and_returns_for_a_relaunch(monkeypatch):
    jobs.script("pass\n")
    words = ("--password", "first-word", "--hub", TOKEN, "--rate", "1")
    recorded(*words)
    for path in filter(Path.is_file, [*Path("out").rglob("*"), *state_folder().rglob("*")]):
        for secret in (b"first-word", b"first-word".hex().encode(), TOKEN.encode()):
            assert secret not in path.read_bytes()
    user, record = User(tell=print, ask=lambda _: True), Path("out/record-1")
    assert trusted_launch(record, user).command[-6:] == words
    with monkeypatch.context() as patch, pytest.raises(TorchmedicError, match="holds a secret"):
        patch.setenv("XDG_STATE_HOME", os.path.abspath("elsewhere"))
        trusted_launch(record, user)
    (record / "run.json").write_text((record / "run.json").read_text().replace("--rate", "--show"))
    with pytest.raises(TorchmedicError, match="holds a secret"):
        trusted_launch(record, user)


def test_a_secret_argument_is_in_no_file_even_if_no_key_can_be_written(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    record, words = Path("record-1"), ("python", "train.py", "--password", "first-word")
    record.mkdir()
    begin(record, {}, words, os.getcwd())
    assert "first-word" not in (record / "run.json").read_text()
    user = User(tell=print, ask=lambda _: True)
    assert trusted_launch(record, user, just_recorded=True).command == words


@pytest.mark.parametrize(
    ("is_config", "text"),
    [
        (False, 'wandb.login(key="Zq8xW3vPl0Kd")'),
        (False, 'server.login(user, "Zq8xW3vPl0Kd")'),
        (False, 'password: Optional[str] = "Zqword"'),
        (False, 'token: str = field(default="Zq8xW3vPl0Kd")'),
        (False, 'API_KEY = (\n    "Zqword"\n)'),
        (False, 'api_key = os.environ.get("NAME") or "Zq8xW3vPl0Kd"'),
        (False, 'add(\n  "--hf-token",\n  help="to write (only)",\n  default="Zq8xW3vPl0Kd",\n)'),
        (False, "# my password is Zq8xW3vPl0Kd"),
        (True, "password:\n  Zqword"),
        (True, "token: >\n  Zq8xW3vPl0Kd"),
        (True, "api_keys:\n  - Zqword"),
        (True, "secrets:\n  openai: Zqword"),
        (True, "env:\n  - name: HF_TOKEN\n    value: Zq8xW3vPl0Kd"),
        (True, "wandb login Zq8xW3vPl0Kd"),
        (True, "curl -u me:Zqword example"),
    ],
)
def test_a_secret_is_hidden_some_way_after_its_name(is_config, text):
    kept = '\nmodel = "resnet50v2"\npad_token = "extra0pad1"\n'
    stored = redacted_source(text + kept, is_config)
    assert "Zq" not in stored and stored.endswith(kept)
    assert stored.count("\n") == (text + kept).count("\n")


def test_a_job_cannot_tell_that_open_is_watched():
    jobs.script("""\
        import io, pickle, subprocess, sys, traceback
        class Reader:
            opener = open
        print(open, open is io.open, pickle.dumps(open), Reader().opener(__file__).name)
        open("unbuffered", "wb", 1).close()
        subprocess.run([sys.executable, "-S", "-V"], bufsize=1, stdout=subprocess.PIPE)
        for call in (lambda: open("absent"), lambda: open("absent", "rb", 1), lambda: open()):
            try:
                call()
            except Exception:
                traceback.print_exc(file=sys.stdout)
        """)
    alone, watched = jobs.plain(sys.executable, "train.py"), recorded()[1]
    assert "RuntimeWarning" in alone.stderr
    assert watched.stdout == alone.stdout and watched.stderr.startswith(alone.stderr)


def test_many_files_are_neither_all_listed_nor_watched_for_long():
    for number in range(40):
        Path(f"{number}.png").write_text("image")
    jobs.script("""\
        import os, pickle
        held = open
        def read(count):
            for number in range(count):
                open(f"{number % 40}.png").close()
            print(type(open).__name__, flush=True)
        if not os.fork():
            os._exit(read(5) or 0)
        os.wait()
        read(6000)
        print(pickle.loads(pickle.dumps(held)) is open)
        """)
    found, result = recorded()
    assert result.stdout.split() == ["builtin_function_or_method"] * 2 + ["True"]
    assert (len(found.manifest.data), found.manifest.more_data) == (16, True)


def test_a_large_file_is_only_sampled():
    with open("large.bin", "wb") as file:
        file.truncate(size := 100 * WHOLE_BYTES)
    before = Checksums().of_file("large.bin", size)
    with open("large.bin", "r+b") as file:
        file.seek(size - 1)
        file.write(b"x")
    assert before.method == "sampled" and before.differs(Checksums().of_file("large.bin", size))


@pytest.mark.warm
def test_settings_the_optimizer_and_the_layers_are_compared():
    jobs.script("""\
        import os, torch
        new = os.path.exists("new")
        torch.manual_seed(3)
        torch.use_deterministic_algorithms(new)
        model = torch.nn.Sequential(torch.nn.Linear(2, 4 + new), torch.nn.Dropout(0.1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + new / 10)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
        with torch.autocast("cpu", enabled=new):
            loss = model(torch.ones(2)).sum()
        loss.backward()
        optimizer.step()
        """)
    old, _ = recorded()
    Path("new").touch()
    new, result = recorded()
    result.assert_healthy()
    assert new.manifest.packages.keys() >= {"torch", "python"}
    assert {change.text: change.at and change.at.line for change in changes(old, new)} == {
        "SGD's lr 0.1 -> 0.2": 6,
        "deterministic algorithms False -> True": None,
        "trained parameters 12 -> 15": None,
        "autocast off -> bfloat16": None,
        "layer 0 Linear(out_features=4) -> Linear(out_features=5)": 5,
    }


def test_the_commit_is_read_without_running_git(system_tool):
    def git(*arguments):
        user = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output([system_tool("git"), *user, *arguments], text=True).strip()

    git("init", "-qb", "trunk")
    assert commit_of(Path.cwd()) is None
    Path("src").mkdir()
    for name in ("a.py", "src/a_longer_name.py"):
        Path(name).write_text("rate = 1\n")
    git("add", ".")
    git("commit", "-qm", "first")
    git("pack-refs", "--all")
    git("worktree", "add", "-q", "--detach", "other")
    head = git("rev-parse", "HEAD")
    git("config", "core.fsmonitor", "touch ran")
    os.utime("a.py", (1, 1))
    found = commit_of(Path("src").absolute())
    assert (found.id, found.branch, found.dirty) == (head, "trunk", False)
    assert commit_of(Path("other").absolute()).id == head
    Path("src/a_longer_name.py").write_text("rate = 2\n")
    assert commit_of(Path.cwd()).dirty and not Path("ran").exists()


@pytest.mark.parametrize("damage", [b"", b"\xfd7zXZ\0garbage", lzma.compress(b"[1]")])
def test_damaged_texts_read_as_none(damage):
    Path("provenance.json").write_text(json.dumps({"sources": {"a.py": {"digest": "1"}}}))
    Path("sources.json.xz").write_bytes(damage)
    assert read_provenance(Path()).texts == {}
