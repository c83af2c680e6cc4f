"""Capsules, and what `torchmedic replay` makes of them. A relaunch is slow, so each tests much."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import jobs
from torchmedic.experiments import sandbox

pytestmark = pytest.mark.warm

LOOP = """
import os, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features, scales = torch.randn(160, 6), torch.ones(160)
scales[101] = 0
model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (x, scale) in enumerate(DataLoader(TensorDataset(features, scales), 8)):
    out = model(x)
    loss = (out.pow(2).sum(1) * scale).sqrt().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("stepped", step, flush=True)
"""
MENDED = LOOP.replace("* scale).sqrt()", "* scale + 1e-6).sqrt()")
FAILS_AT = 12
PRECIOUS = [Path(name) for name in ("train.log", "old.pt", "best.pt")]
DESTRUCTIVE = """
if "DESTROY" in os.environ:
    open("train.log", "w").close()
    os.unlink("old.pt")
    torch.save({}, "best.pt")
"""


def record(source=LOOP, flags=("--stop",), **options):
    return jobs.watched("python", jobs.script(source), flags=flags, **options)


def relaunch_outputs():
    return [path.read_text() for path in sorted(Path("out").glob("*/replay-*/output.0.log"))]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return {"folder": tmp_path_factory.mktemp("failed")}


@pytest.fixture
def failed(kept, monkeypatch):
    """One failed run, restored for each test in the folder that its record names."""
    work, copy = kept["folder"] / "work", kept["folder"] / "copy"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    if "result" in kept:
        shutil.copytree(copy, work, dirs_exist_ok=True)
    else:
        result = record(LOOP.replace("torch.manual_seed", DESTRUCTIVE + "torch.manual_seed"))
        shutil.copytree(work, copy)
        kept["result"] = result
    return kept["result"]


def test_a_failure_is_traced_harmlessly_without_a_step_and_is_gone_after_the_edit(failed):
    assert (failed.status, failed.stdout.split()[-1]) == (1, str(FAILS_AT - 1))
    assert "1 batch, the random state and the weights" in failed.stderr
    assert "torchmedic replay out" in failed.stderr

    for file in PRECIOUS:
        file.write_text("precious")
    destroy = {} if sandbox.best_available().kind == "none" else {"DESTROY": "1"}
    assert jobs.replayed(env={**os.environ, **destroy}).status == 1
    assert [file.read_text() for file in PRECIOUS] == ["precious"] * 3
    assert (failed.finding["step"], failed.finding["samples"]) == (FAILS_AT, [101])
    assert failed.finding["title"].startswith("`sqrt` got 0")
    assert "`sqrt` got 0" in jobs.plain(*jobs.TORCHMEDIC, "explain", "out").stdout

    shutil.copytree("out", "elsewhere", ignore=shutil.ignore_patterns("record-*"))
    alone = jobs.plain("python", "-I", "elsewhere/repro.py")
    assert "AssertionError: the gradient is not finite" in alone.stderr
    assert torch.load("out/repro.pt", weights_only=True)["x"].tolist() == [0.0]

    jobs.script(MENDED)
    second = jobs.replayed()
    assert (second.status, second.stdout.split()[:2]) == (0, ["replay", "gone:"])
    assert not any("stepped" in output for output in relaunch_outputs())
    assert failed.report["outcome"] == "failed"


def test_without_stop_it_is_reported_at_once_and_the_job_goes_on():
    source = LOOP + "    if step == 15: sys.stdin.readline()\n"
    with jobs.started("python", jobs.script(source)) as job:
        assert job.stderr.readline().startswith("torchmedic: error[non-finite]: the gradients")
        output, _ = job.communicate("\n")
    assert (job.returncode, output.split()[-1]) == (0, "19")
    report = jobs.Result(0, "", "").report
    assert (report["outcome"], report["capsule"]["weights"]) == ("degraded", True)


def test_without_a_capsule_it_trains_and_a_failure_that_stays_away_is_not_called_gone():
    source = LOOP.replace("scales[101] = 0", "scales[101] = 'GLITCH' not in os.environ")
    glitching = {**os.environ, "GLITCH": "1"}
    result = record(source, flags=["--stop", "--no-capsule"], env=glitching)
    assert result.report["capsule"] is None
    assert not list(Path("out").rglob("*.pt"))
    refused = jobs.replayed()
    assert (refused.status, relaunch_outputs()) == (2, [])
    away = jobs.replayed("--yes")
    assert away.status == 2
    assert "could not tell: training now gets past" in away.stdout
    assert jobs.replayed(input="y\n", env=glitching).status == 1
    assert result.finding["samples"] == [101]


WEIGHTLESS = {
    "exceed the limit": "ballast = nn.Linear(600, 600)",
    "disk space is short": "import shutil; full = shutil.disk_usage('.')._replace(free=1000)\n"
    "shutil.disk_usage = lambda _: full",
    "they are sharded": "model[0].weight.ds_id = 0  # as DeepSpeed marks a partitioned one",
}


def test_without_weights_a_bad_sample_is_found_on_fresh_ones():
    Path("pyproject.toml").write_text("[tool.torchmedic]\ncapsule-limit-mib = 1\n")
    for why, line in WEIGHTLESS.items():
        result = record(LOOP.replace("optimizer =", f"{line}\noptimizer ="))
        assert why in result.report["capsule"]["no_weights"]
        assert not list(Path("out").rglob("weights*.pt"))
    replay = jobs.replayed("--no-sandbox")
    assert (replay.status, result.finding["samples"]) == (1, [101])
    assert "on fresh weights" in replay.stdout


def test_state_that_depends_on_the_step_is_reached_by_training_even_unseeded():
    source = MENDED.replace("torch.manual_seed(0)\n", "").replace(
        "model(x)", "model(x) / (9 - step)"
    )
    result = record(source)
    replay = jobs.replayed()
    assert "training up to step 9, which takes about" in replay.stderr
    assert (replay.status, result.finding["step"], result.finding["samples"]) == (1, 9, [])
    assert "/ 0" in result.finding["title"]


def test_a_lower_learning_rate_is_tested_by_training_again():
    source = MENDED.replace("* scale + 1e-6).sqrt()", "* scale)").replace("nn.Tanh()", "nn.ReLU()")
    result = record(source.replace("lr=0.01", "lr=9.0"))
    assert result.finding["title"].startswith("training diverged")
    jobs.script(source)
    assert jobs.replayed().status == 0


def test_an_edit_in_the_dataset_is_noticed():
    source = """
        import torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 64
            def __getitem__(self, index): return torch.full((3,), abs(index - 40.0)).log()
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for x in torch.utils.data.DataLoader(Data(), 4, shuffle=True, num_workers=1):
            model(x).sum().backward()
            optimizer.step()
    """
    result = record(source, flags=["--stop", "--replay"])
    assert result.finding["title"] == "`log` in the dataset got 0 and gave infinity"
    assert result.finding["samples"] == [40]
    assert Path("out/repro.py").exists()
    jobs.script(source.replace(".log()", ".log1p()"))
    assert jobs.replayed().status == 0


def test_a_crash_is_replayed_until_it_is_mended():
    source = MENDED.replace(
        "out = model(x)", "out = model(x).gather(1, (scale == 0).long()[:, None] * 7)"
    )
    assert record(source).finding["code"] == "index-out-of-range"
    assert jobs.replayed().status == 1
    assert "index 7 is out of bounds" in jobs.plain("python", "out/repro.py").stderr
    jobs.script(MENDED)
    assert jobs.replayed().status == 0


def test_it_asks_without_a_sandbox_and_before_a_strangers_command(failed, monkeypatch, tmp_path):
    jobs.script("print('started')")
    monkeypatch.setenv("MKL_NUM_THREADS", "2")
    monkeypatch.setenv("TORCHMEDIC_SANDBOX", "none")
    unprotected = jobs.replayed("--yes")
    assert "--no-sandbox" in unprotected.stderr
    assert "MKL_NUM_THREADS=1 as recorded (now 2)" in unprotected.stderr
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    foreign = jobs.replayed("--no-sandbox", input="n\n")
    assert "not recorded by you" in foreign.stderr
    assert "python train.py" in foreign.stderr
    assert (unprotected.status, foreign.status, relaunch_outputs()) == (2, 2, [])
    jobs.replayed("--no-sandbox", input="y\n")
    assert "started" in relaunch_outputs()[0]


def test_a_capsule_cannot_run_code(failed):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(Path("sprung").absolute()),)

    for path in Path("out").rglob("*.pt"):
        torch.save({"start": Trap()}, path)
    assert jobs.replayed("--no-sandbox").status == 2
    assert not Path("sprung").exists()


def test_a_relaunch_that_stands_still_is_ended(failed):
    jobs.script("import time; time.sleep(600)")
    replay = jobs.replayed("--time-limit", "1")
    assert replay.status == 2
    assert "time limit" in replay.stdout


@pytest.mark.cold  # the job signals its parent
def test_ctrl_c_during_the_replay_leaves_the_first_diagnosis():
    interrupting = """
import os, signal, time
if "TORCHMEDIC_REPLAY_PLAN" in os.environ:
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)
"""
    result = record(interrupting + LOOP, flags=["--stop", "--replay", "--no-sandbox"])
    assert (result.status, result.report["gaps"]) == (1, ["no replay: it was interrupted"])
    assert "help: " in result.stderr


def test_by_default_it_takes_the_latest_run_also_in_a_folder_of_the_users():
    jobs.plain(*jobs.TORCHMEDIC, "run", "true")
    jobs.watched("python", jobs.script("import torch\ntorch.ones(2) @ torch.ones(3)"))
    assert "train.py" in jobs.plain(*jobs.TORCHMEDIC, "replay").stderr


def test_there_must_be_something_to_replay():
    assert "no recorded run here" in jobs.plain(*jobs.TORCHMEDIC, "replay").stderr
    jobs.watched("true")
    replay = jobs.replayed()
    assert (replay.status, replay.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("fault", ["* scale).sqrt()", "* scale).log()"])
def test_late_in_a_run_of_very_quick_steps(fault):
    """There most steps are judged by their loss alone."""
    source = LOOP.replace("160", "21_000").replace("scales[101]", "scales[20_101]")
    source = source.replace("* scale).sqrt()", fault).replace("lr=0.01", "lr=1e-6")
    result = record(source, flags=["--replay"])
    assert (result.report["replay"]["verdict"], result.report["gaps"]) == ("reproduced", [])
    assert (result.finding["step"], result.finding["samples"]) == (20_101 // 8, [20_101])


def test_lazy_layers_get_the_saved_weights():
    result = record(LOOP.replace("nn.Linear(6, 8)", "nn.LazyLinear(8)"))
    assert "in one step, with the saved batch on the saved weights" in jobs.replayed().stdout
    assert [(each["title"][:12], each["samples"]) for each in result.report["findings"]] == [
        ("`sqrt` got 0", [101])
    ]


def test_weights_that_fit_only_in_part_are_not_used(failed):
    jobs.script(LOOP.replace("nn.Linear(8, 2)", "nn.Linear(8, 3)"))
    assert "on fresh weights" in jobs.replayed().stdout


def test_an_error_under_the_tracer_is_not_laid_to_the_job(failed):
    refusal = "    assert not torch._C._len_torch_dispatch_stack(), 'no modes'\n    out ="
    jobs.script(LOOP.replace("    out =", refusal))
    replay = jobs.replayed("--out", "again")
    said = " ".join(replay.stdout.split())
    assert (replay.status, "no modes. The replay may have caused that" in said) == (2, True)
    assert "error[" not in said

    jobs.script(LOOP.replace("torch.manual_seed(0)", "torch.manual_sead(0)"))
    assert "error[unknown-name]" in jobs.replayed("--out", "again").stdout


def test_a_batch_that_cannot_come_first_is_reached_by_training():
    source = LOOP.replace("    out =", "    assert step or scale.all()\n    out =")
    assert "by training up to" in record(source, ["--replay"]).report["replay"]["summary"]


def test_ignored_labels_stay_the_cause_whatever_operation_divides():
    source = LOOP.replace("torch.ones(160)", "torch.ones(160).long()")
    source = source.replace("scales[101] = 0", "scales[96:104] = -100").replace(
        "(out.pow(2).sum(1) * scale).sqrt().mean()",
        "nn.functional.cross_entropy(out, scale, reduction='sum') / (scale >= 0).sum()",
    )
    result = record(source, ["--replay"])
    assert result.report["replay"]["verdict"] == "reproduced"
    assert "every label of the batch is ignored" in result.finding["title"]


def test_flex_attention_is_traced_as_one_operation():
    source = """
        import torch
        from torch.nn.attention import flex_attention as flex
        flex._validate_device = lambda *_: None  # it has a backward pass on the CPU, and refuses it
        data = torch.rand(24, 1, 8, 16) + 0.5
        data[13] = 0
        layer = torch.nn.Linear(16, 16, bias=False)
        optimizer = torch.optim.SGD(layer.parameters())
        for x in torch.utils.data.DataLoader(data, 4):
            mixed = flex.flex_attention(layer(x), x, x, lambda s, b, h, q, k: s / s.abs())
            optimizer.zero_grad()
            mixed.mean().backward()
            optimizer.step()
    """
    finding = record(source, ["--stop", "--replay"]).finding
    assert (finding["title"], finding["samples"]) == ("`flex_attention` gave NaN", [13])
