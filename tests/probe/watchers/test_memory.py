"""Leaks and out-of-memory deaths in real jobs."""

import shutil
import sys
from pathlib import Path

import pytest

from jobs import script, watched
from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.memory import GrowingVariable
from torchmedic.sources.run_folder.fact_files import read_fact_files

pytestmark = [
    pytest.mark.xdist_group("leaks"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc"),
    pytest.mark.warm,
]

# The words that each title has, and the line that it points at.
LEAKS = {
    "kept_loss": ("`losses` keeps tensors with their autograd graphs", "losses.append(run"),
    "summed_loss": ("`total` sums tensors", "total += run.step"),
    "meter": ("`self.sum` of `Meter` sums", "self.sum += value"),
    "dict_entry": ("`RESULTS['loss']` keeps", 'RESULTS["loss"].append'),
    "never_backpropagated": ("`scores['val']` keeps tensors", "scores[key].append"),
    "kept_outputs": ("`self.outputs` of `Recorder` keeps", "self.outputs.append"),
    "kept_arrays": ("`arrays` keeps every step's results: 512.", "arrays[number] ="),
    "kept_slices": ("`corners` keeps every step's results: 512.", "corners +="),
    "concatenated": ("`bank` keeps every step's results: 390.", "bank = torch.cat"),
    "piled_hooks": ("model.0` gains hooks", "register_forward_hook(lambda *_"),
    "piled_tensor_hooks": ("model.0.weight` gains hooks", "weight.register_hook"),
    "hook_that_keeps": ("`features` keeps tensors", "features.append(out)"),
    "carried_state": (
        "`state` carries the graph of all earlier steps",
        "state = cell(batch, state)",
    ),
    "handed_on": ("`diary` keeps tensors", "note(diary"),
    "untouched": ("`items` keeps every", "items.append"),
}
HEALTHY = (
    *("floats", "bounded_deque", "filling_buffer", "first_epoch_cache", "gathered_for_an_epoch"),
    *("gathered_in_the_only_epoch", "views_of_the_data", "longer_episodes", "detached_state"),
    *("a_loss_each_epoch", "longer_inputs", "refilled_ever_longer", "resized_array"),
)


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    """Each one's facts, from a single job."""
    folder = tmp_path_factory.mktemp("leaks")
    shutil.copy(Path(__file__).with_name("leaking_job.py"), folder)
    done = watched("leaking_job.py", *LEAKS, *HEALTHY, cwd=folder)
    assert done.status == 0, done.stderr
    assert "user code ran" not in done.stdout
    assert "memory watcher" not in (folder / "out/report.json").read_text()
    facts = {}
    for name, pid, status in map(str.split, done.stdout.splitlines()):
        assert status == "0", done.stderr
        (folder / name / "probe").mkdir(parents=True)
        for kind in ("growing_variables", "memory_use"):
            for path in folder.glob(f"out/*/probe/*-{pid}.{kind}.json"):
                shutil.copy(path, folder / name / "probe")
        facts[name] = Evidence([*read_fact_files(folder / name), Exit(status=0, of="job")])
    return facts


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_named_with_its_line(scenarios, name):
    (finding,) = judge(scenarios[name], Settings()).findings
    assert (finding.code, finding.severity) == ("memory-leak", "warning")
    assert LEAKS[name][0] in finding.title
    assert LEAKS[name][1] in finding.location.code


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_left_alone(scenarios, name):
    assert judge(scenarios[name], Settings()).findings == ()


def test_the_call_that_feeds_a_meter_is_shown(scenarios):
    (finding,) = judge(scenarios["meter"], Settings()).findings
    assert "average.update(" in finding.related[0].code


def test_only_a_graph_that_was_not_backpropagated_has_activations(scenarios):
    (freed,), (kept,) = (
        scenarios[name].of(GrowingVariable) for name in ("kept_loss", "never_backpropagated")
    )
    assert freed.step_saved_bytes == 0
    assert kept.step_saved_bytes == pytest.approx(16384 * 8 * 4, rel=0.01)


LIMITED = """
    import os, resource, signal, torch

    def main():
        model = torch.nn.Linear(2048, 1024)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        kept = []
        for step in range(200):
            optimizer.zero_grad()
            model(torch.ones(1, 2048)).sum().backward()
            optimizer.step()
            if step == 0 and {limited}:
                mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (mapped + (400 << 20), -1))
            {body}

    main()
"""


def test_a_leak_is_the_cause_of_the_refusal_that_it_leads_to():
    done = watched(script(LIMITED.format(limited=True, body="kept.append(torch.ones(4 << 20))")))
    (finding,) = done.report["findings"]
    assert (finding["code"], finding["severity"]) == ("memory-leak", "error")
    assert "16.00 MiB more a step, until memory ran out" in finding["title"]
    assert "address-space limit" in finding["explanation"]
    assert [each["code"] for each in finding["consequences"]] == ["host-out-of-memory"]
    assert done.report["outcome"] == "failed"


def test_a_refusal_without_a_leak_gets_a_breakdown():
    done = watched(
        script(LIMITED.format(limited=True, body="table = torch.ones(64 << 20); twin = table + 1"))
    )
    (finding,) = done.report["findings"]
    assert finding["code"] == "host-out-of-memory"
    assert "`table` held 256.00 MiB" in finding["title"]
    assert "`table` (in `main`) 256.00 MiB" in finding["explanation"]


def test_a_kill_is_explained_by_what_was_written_before():
    body = "kept.append(torch.ones(2 << 20)); step == 30 and os.kill(os.getpid(), signal.SIGKILL)"
    (finding,) = watched(script(LIMITED.format(limited=False, body=body))).report["findings"]
    assert (finding["code"], finding["confidence"]) == ("memory-leak", "likely")
    assert finding["title"].endswith("`kept` keeps every step's results: 8.00 MiB more a step")
    assert "was then still free" in finding["explanation"]
    assert [each["code"] for each in finding["consequences"]] == ["host-out-of-memory"]
