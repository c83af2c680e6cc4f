"""Nothing links one run, job or model to another, and `healthy` needs training that was seen."""

import shutil
from pathlib import Path

import pytest

import torchmedic
from torchmedic.analysis.claims import Effect, claim
from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit, Stack, Trained
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.errors import Raised
from torchmedic.reports import terminal
from torchmedic.rules.declaration import rule

STORED = Path(__file__).parents[1] / "fixtures/format-1"


def traceback(error, line=9, rank=None):
    lines = ["Traceback (most recent call last):", f'  File "train.py", line {line}, in <module>']
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{text}\n" for text in (*lines, "    loss = f(x)", error))


BAD_LABEL = "IndexError: Target 10 is out of bounds."
PEER_LEFT = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:29"


def explained(files):
    for name, text in files.items():
        Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("logs", name).write_text(text)
    return torchmedic.explain("logs")


@pytest.mark.parametrize(
    "names",
    [
        ("rank1.log", "rank0.log"),
        ("train_node1.err", "train_node0.out"),
        ("worker.log", "master.log"),
        ("node1/train.log", "node0/train.log"),
        ("cn13.log", "cn12.log"),
        ("1.log", "0.log"),
        ("4411_1_log.err", "4411_0_log.err"),
        ("x/attempt_0/1/stderr.log", "x/attempt_0/0/stderr.log"),
        ("job.e4411", "job.o4411"),
    ],
)
def test_the_files_of_one_job_give_one_cause(names):
    texts = traceback(BAD_LABEL, rank=1), traceback(PEER_LEFT, 12, rank=0)
    diagnosis = explained(dict(zip(names, texts, strict=True)))
    (finding,) = diagnosis.findings
    assert (finding.code, finding.source, diagnosis.sources) == ("label-out-of-range", None, ())
    assert len(finding.consequences) == 1


@pytest.mark.parametrize(
    "names",
    [
        ("slurm-4411.out", "slurm-4412.out"),
        ("job1.log", "job2.log"),
        ("bert.log", "resnet.log"),
        ("a/rank1.log", "b/rank0.log"),
        ("run1/train.log", "run2/train.log"),
        ("lora_rank8.log", "lora_rank16.log"),
        ("07.log", "08.log"),
    ],
)
def test_other_jobs_get_a_verdict_each(names):
    texts = traceback(BAD_LABEL, rank=1), traceback(PEER_LEFT, 12, rank=0)
    diagnosis = explained(dict(zip(names, texts, strict=True)))
    found = {each.source: (each.code, each.consequences) for each in diagnosis.findings}
    assert found[f"logs/{names[0]}"] == ("label-out-of-range", ())
    assert sorted(found) == [each.source for each in sorted(diagnosis.sources, key=str)]
    assert [each.outcome for each in diagnosis.sources] == ["failed", "failed"]


def test_a_launchers_log_joins_its_ranks_logs():
    killed = "E0101 torch.distributed.elastic: failed (exitcode: -9) local_rank: 1 (pid: 71)\n"
    table = "  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 71)\n"
    files = {"rank0.log": traceback(PEER_LEFT), "rank1.log": "", "slurm-4411.out": killed + table}
    assert [each.code for each in explained(files).findings] == ["rank-killed"]


def test_run_folders_together_say_what_each_says_alone():
    runs = [STORED / name for name in ("silent", "crash", "deadlock", "nan")]
    alone = {str(run): torchmedic.explain(run) for run in runs}
    together = torchmedic.explain(*runs)
    assert {each.source: each.outcome for each in together.sources} == {
        name: each.outcome for name, each in alone.items()
    }
    for name, each in alone.items():
        found = [(f.title, f.consequences) for f in together.findings if f.source == name]
        assert found == [(f.title, f.consequences) for f in each.findings]
    assert (together.outcome, together.steps) == ("failed", None)


def test_a_thousand_jobs_fit_one_screen():
    files = {
        f"slurm-{4000 + n}.out": traceback(BAD_LABEL) if n % 2 else "done\n" for n in range(1000)
    }
    first, second = terminal.render(explained(files), width=200).splitlines()[:2]
    assert first.startswith("failed") and first.endswith("and 497 more: label-out-of-range")
    assert second.startswith("unknown") and second.endswith("and 497 more: no fault found")


def raised(error, line, **origin):
    kind, _, message = error.partition(": ")
    frames = (Frame(file="train.py", line=line, own=True),)
    return Raised(type=kind, message=message, frames=frames, origin=Origin(**origin))


def judged(*facts, rules=None):
    return judge(Evidence(facts, name="job.log"), Settings(), rules)


def test_the_last_run_of_a_log_leads_and_a_repeated_fault_is_reported_once():
    labels = [raised(BAD_LABEL, 9, attempt=n) for n in range(2)]
    diagnosis = judged(*labels, raised("KeyError: 'lr'", 3, attempt=2))
    assert [(each.code, each.source) for each in diagnosis.findings] == [
        ("other-exception", "job.log, run 3 of 3"),
        ("label-out-of-range", "job.log, run 2 of 3"),
    ]
    assert diagnosis.findings[1].explanation.endswith("The same happened in run 1 of 3.")


def test_one_code_at_two_lines_is_two_findings_unless_on_different_ranks():
    def lines(*facts):
        return [(each.location.line, each.ranks) for each in judged(*facts).findings]

    assert lines(raised(BAD_LABEL, 9), raised(BAD_LABEL, 20)) == [(9, ()), (20, ())]
    apart = raised(BAD_LABEL, 9, ranks=(0,)), raised(BAD_LABEL, 20, ranks=(1,))
    assert lines(*apart) == [(9, (0, 1))]


def test_processes_that_run_side_by_side_are_not_each_others_cause():
    crash = Stack(frames=(), reason="Segmentation fault", origin=Origin(process="h-2", live=True))
    diagnosis = judged(raised(BAD_LABEL, 9, process="h-1", live=True), crash)
    assert [each.code for each in diagnosis.findings] == ["label-out-of-range", "native-crash"]


@pytest.mark.parametrize(("model", "codes"), [(0, ["cause"]), (1, ["cause", "effect"])])
def test_one_models_fault_leads_to_nothing_in_another(model, codes):
    def about(number):
        return lambda evidence: [claim(evidence.facts[number], title="", explanation=[], fix=[])]

    cause = rule("cause", leads_to=(Effect.YIELDS_NAN,))(_in_a_package(about(0)))
    effect = rule("effect", follows=(Effect.YIELDS_NAN,))(_in_a_package(about(1)))
    facts = [Trained(steps=1, origin=Origin(model=number)) for number in (0, model)]
    assert [each.code for each in judged(*facts, rules=[cause, effect]).findings] == codes


def _in_a_package(find):
    find.__module__ = rule.__module__
    return find


@pytest.mark.parametrize(
    ("seen", "outcome"),
    [([Trained(steps=3)], "healthy"), ([Trained(steps=0, passes=3)], "healthy"), ([], "unknown")],
)
def test_healthy_needs_training(seen, outcome):
    assert judged(*seen, Exit(status=0, of="job")).outcome == outcome


@pytest.mark.parametrize("content", ["", '{"rank": '])
def test_a_fact_that_cannot_be_read_is_a_gap(content):
    shutil.copytree(STORED / "silent", "run")
    for path in Path("run").glob("record-1/probe/vm-*.json"):
        path.write_text(content)
    diagnosis = torchmedic.explain("run")
    assert (diagnosis.outcome, diagnosis.findings) == ("unknown", ())
    assert "empty or damaged: vm-9448.curves.json" in diagnosis.gaps[-1]
    assert "not all of the run could be seen" in terminal.render(diagnosis)


def test_a_run_is_not_healthy_if_a_rule_could_not_judge_it(monkeypatch):
    monkeypatch.delenv("TORCHMEDIC_STRICT")
    broken = rule("broken")(_in_a_package(lambda evidence: [1 / 0]))
    diagnosis = judged(Trained(steps=3), Exit(status=0, of="job"), rules=[broken])
    assert diagnosis.outcome == "unknown"
    assert "the rule broken failed" in diagnosis.gaps[0]
