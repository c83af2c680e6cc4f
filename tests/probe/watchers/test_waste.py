"""`torchmedic run` finds wasted time, and leaves the healthy look-alikes alone."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import jobs
from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.settings import Settings
from torchmedic.sources.run_folder.fact_files import read_fact_files

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the job forks"),
    pytest.mark.xdist_group("waste"),
]
SPEED = {"anomaly-mode-on", "tensor-printing", "host-sync", "worker-respawn", "input-bound"}
SPEED |= {"recompilation"}


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    """Each scenario's findings about speed, from the fact files of its own process."""
    home = tmp_path_factory.mktemp("waste")
    job = shutil.copy(Path(__file__).with_name("wasteful_job.py"), home)
    shutil.copy(jobs.SIMULATED_DEVICE, home)
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHMEDIC_STRICT": "1"}
    result = jobs.watched(sys.executable, str(job), cwd=home, env=variables)
    written = home / "out/record-1/probe"
    assert [path.read_text() for path in written.glob("*.gaps")] == []
    assert list(written.glob("*.scratch")) == []
    found = {}
    for line in result.stdout.splitlines():
        if line.startswith("scenario "):
            _, name, pid, status = line.split()
            assert status == "0", result.stderr
            (home / name / "probe").mkdir(parents=True)
            for path in written.glob(f"*-{pid}.*.json"):
                shutil.copy(path, home / name / "probe")
            findings = judge(Evidence(read_fact_files(home / name)), Settings()).findings
            found[name] = [finding for finding in findings if finding.code in SPEED]
    return found


@pytest.mark.parametrize(
    ("scenario", "code", "line", "words"),
    [
        ("anomaly_block", "anomaly-mode-on", "detect_anomaly()", "anomaly detection is on"),
        ("anomaly_that_no_sample_sees", "anomaly-mode-on", "anomaly(True)", "which alone takes"),
        ("hidden_log", "tensor-printing", "logging.debug", "even if nothing is shown"),
        ("slow_samples", "input-bound", "the slow line", "has no workers"),
        ("slow_samples_in_workers", "input-bound", "the slow line", "has 2 workers"),
        ("slow_samples_for_an_idle_device", "input-bound", "the slow line", "has no workers"),
        ("slow_start", "worker-respawn", "DataLoader(", "Set `persistent_workers=True`"),
        ("loader_built_in_the_loop", "worker-respawn", "DataLoader(", "Build the loader once"),
        ("changing_shapes", "recompilation", "def forward", "size mismatch"),
        ("reads_from_a_device", "host-sync", "row.item()", "300 reads"),
    ],
)
def test_waste_is_found_at_its_line(scenarios, scenario, code, line, words):
    (finding,) = scenarios[scenario]
    assert (finding.code, finding.severity) == (code, "warning")
    assert line in finding.location.code
    assert words in f"{finding.title} {finding.explanation} {finding.fix}"
    assert 0 < finding.share <= 1


def test_the_way_to_a_slow_line_in_a_worker_is_shown(scenarios):
    (finding,) = scenarios["slow_samples_in_workers"]
    assert "`download`" in finding.title
    entry, built = finding.related[:2]
    assert (entry.function, "num_workers=2" in built.code) == ("__getitem__", True)


@pytest.mark.parametrize(
    "scenario",
    [
        "anomaly_for_one_step",
        "printing_after_training",
        "workers_keep_up",
        "tiny_steps",
        "persistent_workers",
        "few_quick_forks",
        "two_shapes",
        "reads_on_the_cpu",
        "one_long_wait_for_a_device",
        "slow_samples_for_a_busy_device",
        "a_long_wait_for_each_accumulated_batch",
    ],
)
def test_a_look_alike_is_left_alone(scenarios, scenario):
    assert scenarios[scenario] == []
