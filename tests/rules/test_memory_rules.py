"""The memory rules on facts that only a GPU, a cluster or a long run would give."""

from dataclasses import replace

import pytest

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.memory import (
    GrowingVariable,
    MemoryBreakdown,
    MemoryLimit,
    MemoryUse,
    Variable,
)

MIB, GIB = 1 << 20, 1 << 30
LINE = Frame(file="train.py", line=9, code="outs.append(out)", own=True)
FULL = Raised(
    type="torch.OutOfMemoryError",
    message="CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of "
    "16.00 GiB of which 100.00 MiB is free. Of the allocated memory 15.00 GiB is allocated by "
    "PyTorch, and 200.00 MiB is reserved by PyTorch but unallocated.",
)
KILLED = Exit(status=-9, of="job")


def growth(**fields):
    usual = GrowingVariable(
        origin=Origin(step=100),
        name="outs",
        bytes=10 * GIB,
        items=100,
        rises=6,
        step_bytes=100 * MIB,
        step_items=1,
        step_seconds=2,
        epochs="more",
        adding_line=LINE,
    )
    return replace(usual, **fields)


def on_gpu(*variables):
    breakdown = MemoryBreakdown(
        at_failure=True, parameters=GIB, optimizer=2 * GIB, variables=variables
    )
    return MemoryUse(device="cuda:0", used=15 * GIB, breakdown=breakdown)


def in_cgroup(free, **fields):
    room = MemoryLimit(free=free, limit=16 * GIB, kind="cgroup", sharers=fields.pop("sharers", 1))
    return MemoryUse(**{"origin": Origin(step=100), "used": 12 * GIB, "room": room, **fields})


def findings(*facts):
    return judge(Evidence(facts), Settings()).findings


def test_a_leak_on_the_gpu_is_the_cause_of_its_error():
    (finding,) = findings(FULL, growth(device="cuda:0"), on_gpu())
    assert "100.00 MiB more on cuda:0 a step, until memory ran out" in finding.title
    assert [each.code for each in finding.consequences] == ["gpu-out-of-memory"]


@pytest.mark.parametrize("other", [{"device": "cpu"}, {"device": "cuda:0", "bytes": 300 * MIB}])
def test_a_leak_that_is_elsewhere_or_small_is_not_the_cause(other):
    found = [(each.code, each.severity) for each in findings(FULL, growth(**other), on_gpu())]
    assert found == [("gpu-out-of-memory", "error"), ("memory-leak", "warning")]


def test_a_buffer_whose_bound_is_too_high_is_named_but_is_no_leak():
    buffer = Variable(name="outs", bytes=10 * GIB, items=100)
    (finding,) = findings(FULL, growth(device="cuda:0", capped=True), on_gpu(buffer))
    assert finding.code == "gpu-out-of-memory"
    assert finding.explanation.startswith(
        "Held: `outs` (100 items) 10.00 GiB; optimizer state 2.00 GiB; parameters 1.00 GiB; "
        "the rest 2.00 GiB.\n`outs` was still growing, by 100.00 MiB a step."
    )
    assert finding.related[0].line == 9


def test_outputs_kept_by_an_evaluation_get_the_advice_that_cures_it():
    (finding,) = findings(
        FULL, on_gpu(Variable(name="outs", bytes=11 * GIB, items=90, graphs=True))
    )
    assert "torch.no_grad()" in finding.fix.splitlines()[0]


def test_a_kill_reports_the_last_measurement_and_the_workers():
    (finding,) = findings(KILLED, in_cgroup(200 * MIB, used=GIB, workers=(3 * GIB,) * 4))
    assert "only 200.00 MiB of the job's memory limit of 16.00 GiB" in finding.explanation
    assert "4 loader workers held up to 3.00 GiB each" in finding.explanation
    assert finding.fix.startswith("The loader workers hold most")


def test_a_kill_with_memory_to_spare_is_not_blamed_on_memory():
    (tight,), (roomy,) = (findings(KILLED, in_cgroup(free, used=GIB)) for free in (MIB, 9 * GIB))
    assert (tight.confidence, roomy.confidence) == ("likely", "possible")
    assert "had memory to spare" in roomy.title


def test_a_kill_that_was_asked_for_is_not_blamed_on_a_leak():
    found = findings(replace(KILLED, requested=True), growth(), in_cgroup(GIB))
    assert [each.severity for each in found if each.code == "memory-leak"] == ["warning"]


def test_ranks_that_share_a_limit_use_it_up_together():
    facts = []
    for rank in (0, 1):
        origin = Origin(step=100, ranks=(rank,))
        facts += [growth(origin=origin), in_cgroup(4000 * MIB, origin=origin, sharers=2)]
    (finding,) = findings(*facts)
    assert "would run out near step 120, after another 40 s" in finding.explanation
    assert finding.rank is None
    assert findings(*facts[1:])[0].rank == 1


def test_the_first_epoch_gets_no_warning_while_the_job_runs():
    first = growth(epochs="one")
    assert findings(first) == ()
    assert findings(first, Exit(status=0, of="job"))[0].confidence == "likely"


def test_a_steady_rise_without_a_holder_is_a_note_and_a_warm_up_is_nothing():
    steps = (1, 250, 300, 400, 500, 700, 1000)
    (note,) = findings(in_cgroup(GIB, history=tuple((step, step * 4 * MIB) for step in steps)))
    assert (note.severity, "4.00 MiB a step" in note.title) == ("note", True)
    warm_up = tuple((step, min(step, 500) * 8 * MIB) for step in steps)
    assert findings(in_cgroup(GIB, history=warm_up)) == ()


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "")),
        (
            "5:cpu:/\n4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_limit_on_a_parent_cgroup_is_found(tmp_path, membership, folder, files):
    from torchmedic.probe.watchers.memory.usage import cgroup_limits

    limit, usage, prefix = files
    group = tmp_path / folder
    (group / "step").mkdir(parents=True)
    (group / "step" / limit).write_text("9223372036854771712\n" if prefix else "max\n")
    (group / limit).write_text("1000\n")
    (group / usage).write_text("900\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 100\n{prefix}inactive_file 200\n")
    (tmp_path / "cgroup").write_text(membership)
    (found,) = cgroup_limits(str(tmp_path / "cgroup"), str(tmp_path))
    assert (found.free, found.limit, found.kind) == (400, 1000, "cgroup")


@pytest.mark.parametrize(
    ("death", "code"),
    [
        (Exit(status=-9, first=True, origin=Origin(ranks=(1,))), "rank-killed"),
        (
            Raised(
                type="RuntimeError",
                message="DataLoader worker (pid 7) is killed by signal: Killed. ",
            ),
            "worker-killed",
        ),
    ],
)
def test_a_killed_rank_or_worker_gets_the_last_measurement_too(death, code):
    (finding,) = findings(death, in_cgroup(200 * MIB, used=GIB, workers=(3 * GIB,) * 4))
    assert finding.code == code
    assert "4 loader workers held up to 3.00 GiB each" in finding.explanation
