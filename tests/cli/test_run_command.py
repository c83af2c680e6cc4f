"""Flags, settings, errors and the run folder of `torchmedic run`."""

import json
import os
import resource
import stat
from pathlib import Path

import pytest

import jobs
from torchmedic.supervisor import relay_process

pytestmark = pytest.mark.warm

CAUGHT_BY_SHELL = ["sh", "-c", "python train.py; true"]
BAD_SHAPES = "import torch\ntorch.nn.Linear(3, 2)(torch.ones(4, 5))"


def run(*arguments, **options):
    return jobs.plain(*jobs.TORCHMEDIC, *arguments, **options)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["rnu", "train.py"], 2, "the nearest is 'run'"),
        (["run"], 2, "name the command"),
        (["run", "pythn", "train.py"], 127, "pythn: command not found"),
        (["run", "absent.py"], 127, "absent.py: no such file"),
        (["run", "."], 126, "is a folder"),
        (["run", "--ignore", "shape-mismach", "true"], 2, "the nearest is 'shape-mismatch'"),
        (["run", "--fail-on", "never", "true"], 2, "invalid choice"),
        (["codes", "nan"], 2, "non-finite"),
        (["codes", "deadlock"], 2, "collective-mismatch"),
        (["codes", "graph-fred"], 2, "the nearest is 'graph-freed'"),
    ],
)
def test_a_mistake_gets_one_line(arguments, status, words):
    result = run(*arguments)
    assert (result.status, result.stderr.count("\n")) == (status, 1)
    assert words in result.stderr
    assert not Path(".torchmedic").exists()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('ignor = ["graph-freed"]', "the nearest is 'ignore'"),
        ('ignore = ["graph-fred"]', "the nearest is 'graph-freed'"),
        ("fail-on = 3", "tool.torchmedic.fail-on"),
    ],
)
def test_a_bad_setting_is_named(table, words):
    Path("pyproject.toml").write_text(f"[tool.torchmedic]\n{table}\n")
    result = run("run", "true")
    assert result.status == 2
    assert words in result.stderr


def test_an_unknown_watcher_is_named(monkeypatch):
    monkeypatch.setenv("TORCHMEDIC_DISABLE", "batchs")
    assert "the nearest is 'batches'" in run("run", "true").stderr


def test_a_script_alone_runs_with_its_arguments():
    jobs.script("import sys; print(sys.argv[1:])")
    assert run("run", "train.py", "--out", "x", "--", "-h").stdout == "['--out', 'x', '--', '-h']\n"


def test_fail_on_and_the_ways_to_ignore():
    jobs.script(BAD_SHAPES)
    assert jobs.watched(*CAUGHT_BY_SHELL, flags=["--fail-on", "error"]).status == 1
    Path("pyproject.toml").write_text('[tool.torchmedic]\nfail-on = "warning"\n')
    ignored = jobs.watched(*CAUGHT_BY_SHELL, flags=["--ignore", "shape-mismatch"])
    assert (ignored.status, ignored.report["findings"]) == (0, [])
    assert ignored.report["outcome"] == "failed"
    assert run("explain", "out").status == 1
    jobs.script(BAD_SHAPES + "  # torchmedic: ignore[shape-mismatch]")
    assert run("explain", "out").status == 0


def test_an_installed_package_can_count_as_own(monkeypatch):
    package = Path("site-packages/my_models").absolute()
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(BAD_SHAPES)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    Path("pyproject.toml").write_text('[tool.torchmedic]\nown-packages = ["my-models"]\n')
    location = jobs.watched("python", jobs.script("import my_models")).finding["location"]
    assert location["file"] == str(package / "__init__.py")


@pytest.mark.parametrize(
    ("flag", "disable", "gap"), [("-I", "", "never attached"), ("-B", "1", "turned the probe off")]
)
def test_without_the_probe_the_output_is_diagnosed(monkeypatch, flag, disable, gap):
    monkeypatch.setenv("TORCHMEDIC_DISABLE", disable)
    result = jobs.watched("python", flag, jobs.script(BAD_SHAPES))
    assert (result.finding["code"], result.finding["location"]["line"]) == ("shape-mismatch", 2)
    assert result.report["steps"] is None
    assert gap in result.report["gaps"][0]


def test_the_folder_is_private_and_keeps_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    run("run", jobs.script(BAD_SHAPES))
    assert Path(".torchmedic/.gitignore").read_text() == "*\n"
    paths = [Path(".torchmedic/run-1"), *Path(".torchmedic/run-1").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert not any(b"hf_secret" in path.read_bytes() for path in paths if path.is_file())
    launch = json.loads(Path(".torchmedic/run-1/record-1/run.json").read_text())
    assert (launch["format"], launch["environment"]["NCCL_DEBUG"]) == (2, "WARN")


def test_old_runs_stay():
    for number in range(1, 31):
        (old := Path(f".torchmedic/run-{number}")).mkdir(parents=True)
        (old / "report.json").write_text(json.dumps({"outcome": "healthy"}))
    os.symlink("absent", ".torchmedic/.gitignore")
    run("run", "true")
    assert len(list(Path(".torchmedic").glob("run-*/report.json"))) == 31
    assert not Path(".torchmedic/absent").exists()


def test_a_folder_used_again_keeps_both_runs():
    jobs.watched("sh", "-c", "exit 3")
    assert jobs.watched("true").report["outcome"] == "unknown"
    assert run("explain", "out").status == 0
    assert "status 3" in run("explain", "out/record-1").stdout


def test_long_output_is_bounded_and_its_end_is_read():
    source = "import sys\nfor _ in range(400): print('step\\n' * 20_000)\nraise KeyError('last')"
    result = jobs.plain(
        "sh",
        "-c",
        f"{' '.join(jobs.TORCHMEDIC)} run --out out {jobs.script(source)} >/dev/null 2>&1",
    )
    assert "last" in result.finding["title"]
    size = sum(path.stat().st_size for path in Path("out").rglob("*.log"))
    assert size < 3.1 * relay_process.SEGMENT_BYTES
    assert any("middle" in gap for gap in result.report["gaps"])


def test_a_folder_that_cannot_be_made_does_not_stop_the_job(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("out").write_text("a file")
    result = jobs.watched("python", jobs.script(BAD_SHAPES))
    assert "expects 3 features" in result.stderr
    assert "a temporary folder was used" in " ".join(result.stderr.split())
    assert Path("out").read_text() == "a file"


def test_a_full_disk_does_not_reach_the_job():
    source = """
        import torch
        weight = torch.nn.Parameter(torch.ones(1))
        for _ in torch.utils.data.DataLoader(range(5)):
            torch.optim.SGD([weight]).step()
        print("trained")
    """
    jobs.script(source)

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))

    result = jobs.watched(
        "python",
        "-B",
        "train.py",
        preexec_fn=no_room,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert (result.status, result.stdout) == (0, "trained\n")
    assert "could not be written" in result.stderr


def test_a_newer_format_is_refused():
    jobs.watched("true")
    Path("out/record-1/run.json").write_text('{"format": 99, "torchmedic": "9.0"}')
    result = run("explain", "out")
    assert result.status == 2
    assert "upgrade torchmedic" in result.stderr


def test_every_code_has_a_manual_page():
    listing = run("codes").stdout
    assert "label-out-of-range" in listing
    assert "Subtract 1" in run("codes", "label-out-of-range").stdout
    assert max(map(len, listing.splitlines())) <= 80
    assert os.listdir() == []


@pytest.mark.parametrize("in_block", [False, True])
def test_a_plateau_that_ends_is_not_announced(in_block):
    source = """
    import time, torch
    from torch.utils.data import DataLoader, TensorDataset

    torch.manual_seed(0)
    x = torch.randn(2048, 4)
    y = torch.randint(2, (2048,))
    loader = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    for epoch in range(7):
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        scheduler.step()
        if epoch == 2:  # the scheduler's watcher has the run judged now
            time.sleep(2)
            y.copy_(x[:, 0] > 0)
    """
    if in_block:
        block = f"import torchmedic\nwith torchmedic.watch() as run:{source}"
        result = jobs.plain("python", jobs.script(block + "\nprint(run.diagnosis.outcome)"))
        assert result.stdout == "healthy\n"
    else:
        result = jobs.watched("python", jobs.script(source))
        result.assert_healthy()
    assert "warning" not in result.stderr


@pytest.mark.warm
def test_a_syntax_error_in_an_imported_module_is_one_finding_at_its_line():
    jobs.script("def f(:", "broken.py")
    [finding] = jobs.watched("python", jobs.script("import torch, broken")).report["findings"]
    assert (Path(finding["location"]["file"]).name, finding["location"]["line"]) == ("broken.py", 1)


@pytest.mark.warm
def test_the_healthy_line_says_that_an_accumulated_loss_is_that_of_one_pass():
    source = """
    import torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0001)
    for step in range(30):
        optimizer.zero_grad()
        for _ in range(4):
            ((model(torch.ones(1)).sum() - 1000).abs() / 4).backward()
        optimizer.step()
    """
    result = jobs.watched("python", jobs.script(source))
    assert result.stderr.endswith("from 250 to 250 per backward pass, 4 to a step\n")
    assert result.report["losses"][0]["passes"] == 4
