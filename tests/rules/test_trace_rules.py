"""What `explain` concludes from simulated GPU traces, and from the real profiler on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from torchmedic import api
from trace_jobs import SINGLE, WORKERS, Job, loading, rank

COMPILE = "_compile.compile_inner (dynamo_timed)"


def explain(*jobs):
    for number, job in enumerate(jobs):
        Path(f"worker{number}.pt.trace.json").write_bytes(job.text())
    return api.explain(".")


def only(report, code, *words):
    assert [finding.code for finding in report.findings] == [code]
    finding = report.findings[0]
    prose = f"{finding.title} {finding.explanation} {finding.fix}"
    for word in ("saves at most", *words):
        assert word in prose
    return finding


def reads(count=40, length=300, pause=300, name="aten::item", **wait):
    job = Job()
    for _ in job.steps():
        for _ in range(count):
            job.operator(length=length, host=pause)
            job.wait(name, **wait)
    return job


def launches(count=400, length=4, host=30, functions=0):
    job = Job()
    for _ in job.steps(3):
        for _ in range(count):
            for _ in range(functions):
                job.add("python_function", "<built-in function len>", job.now, 0)
            job.operator("aten::add", length, host)
    return job


def compiling(ids, first=3):
    job = Job()
    for number in job.steps(len(ids), first):
        for each in ids[number - first].split():
            job.spend(COMPILE, 500_000, "cpu_op")
            with job.span(f"Torch-Compiled Region{each.replace('#', ': ').strip('?')}", "cpu_op"):
                job.operator()
        job.train(50_000)
        job.wait()
    return job


def stalling(step):
    job = Job()
    for number in job.steps(5, first=0):
        job.spend(WORKERS, 2_000_000 if number == step else 100)
        job.train(70_000)
        job.wait()
    return job


def loading_behind_the_gpu():
    job = Job()
    for _ in job.steps(8):
        job.spend(SINGLE, 40_000)
        job.wait("aten::to", "HtoD (Pageable -> Device)", 500)
        job.train(100_000)
    return job


def loading_in_the_background():
    job = loading(load=10, loader="other")
    job.thread = 555
    job.add("user_annotation", SINGLE, job.events[0]["ts"], 280_000)
    return job


def overlapped():
    job = Job()
    for _ in job.steps():
        job.train(100_000)
        job.collective(60_000, overlapped=True)
        job.collective(5_000)
        job.wait()
    return job


def starting_cuda():
    job = Job()
    for _ in range(30):
        with job.span("aten::to", "cpu_op"):
            job.now += 100_000
            job.wait("aten::copy_", "HtoD (Pageable -> Device)")
    return job


def evaluating():
    job = Job()
    for number in job.steps(8, first=0, marked=False):
        job.spend(WORKERS, 100 if number else 2_000_000)
        job.operator(length=50_000)
        job.wait()
    return job


HEALTHY = {
    "workers that start before an evaluation": evaluating,
    "a fast loader": lambda: loading(load=300, loader=WORKERS),
    "loading behind the GPU": loading_behind_the_gpu,
    "loading in the background": loading_in_the_background,
    "a step too quick to matter": lambda: loading(load=400, work=600),
    "many reads of long kernels": lambda: reads(length=5000, pause=50),
    "short kernels, queued ahead": lambda: launches(length=45, host=10),
    "launches slowed by the Python tracer": lambda: launches(functions=25),
    "few short kernels": lambda: launches(count=20),
    "overlapped communication": overlapped,
    "graph breaks": lambda: compiling(["#0/0 #1/0 #2/0 #3/0", "#0/1 #1/1 #2/1 #3/1", "", ""], 0),
    "first compilations without numbers": lambda: compiling(["? ? ? ?", "?", "", ""], 0),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_gets_no_finding(name):
    assert explain(HEALTHY[name]()).findings == ()


@pytest.mark.parametrize(
    ("loader", "advice"),
    [
        (SINGLE, "`num_workers=2`"),
        (WORKERS, "workers do not keep up"),
        ("## data_load ##", "Load in worker processes"),
        ("[pl][profile][_TrainingEpochLoop].train_dataloader_next", "Load in worker processes"),
    ],
)
def test_input_bound(loader, advice):
    finding = only(explain(loading(loader=loader)), "input-bound", "30% of each", "30 ms", advice)
    assert finding.share == pytest.approx(0.3, abs=0.005)
    assert (finding.severity, finding.confidence) == ("warning", "confirmed")


def test_a_single_stall_is_reported_as_one():
    assert only(explain(stalling(0)), "input-bound", "once, in step 0").severity == "note"
    assert only(explain(stalling(3)), "input-bound", "once, in step 3").confidence == "possible"


def test_without_the_gpus_events_a_wait_is_only_likely():
    job = loading(load=30_000, work=100)
    job.events = [e for e in job.events if e["cat"] in ("cpu_op", "user_annotation")]
    report = explain(job)
    assert only(report, "input-bound", "does not show how much").confidence == "likely"
    assert "lacks the GPU's activity" in report.gaps[0]


def test_host_sync_names_the_line():
    stack = {"Call stack": "/usr/lib/python3.9/abc.py(3): f;train.py(31): score;train.py(50): main"}
    finding = only(explain(reads(**stack)), "host-sync", "`aten::item`", "40 times", ".detach()")
    assert (finding.location.file, finding.location.line) == ("train.py", 31)
    assert finding.share == pytest.approx(0.5, abs=0.03)


def test_host_sync_by_uploads():
    job = reads(name="aten::to", copy="HtoD (Pageable -> Device)")
    only(explain(job), "host-sync", "`aten::to`", "pin_memory=True")


@pytest.mark.parametrize(
    ("call", "advice"), [("DeviceSynchronize", "Event"), ("Free", "empty_cache")]
)
def test_host_sync_outside_operators(call, advice):
    job = Job("hip")
    for _ in job.steps():
        job.train(20_000)
        job.call(call, until=job.gpu_free)
        job.now += 15_000
    only(explain(job), "host-sync", f"`hip{call}` waits for the GPU once a step", advice)


def test_launch_bound():
    finding = only(explain(launches()), "launch-bound", "400 short kernels", "4 us", "`aten::add`")
    assert finding.share == pytest.approx(32 / 36, abs=0.02)
    assert "fused=True" not in finding.fix


def test_launch_bound_by_the_optimizer():
    job = Job()
    for _ in job.steps(3):
        with job.span("Optimizer.step#Adam.step"):
            for _ in range(300):
                job.operator("aten::mul_", 3, 30)
    only(explain(job), "launch-bound", "The optimizer launches 100%", "fused=True")


def test_missing_kernels_are_a_gap_and_no_finding():
    job = launches(length=40)
    kernels = [event for event in job.events if event["cat"] == "kernel"]
    job.events = [event for event in job.events if event["cat"] != "kernel"] + kernels[::3]
    report = explain(job)
    assert report.findings == ()
    assert "67% of the kernels that were launched are not in it" in report.gaps[0]


def test_long_pauses_without_a_known_cause_are_pointed_out():
    job = Job()
    for _ in job.steps():
        job.spend("train.py(20): augment", 60_000, "python_function")
        job.train(20_000)
    report = explain(job)
    (note,), (gap,) = report.findings, report.gaps
    assert (note.code, note.severity, report.outcome) == ("stalled", "note", "unknown")
    assert "the GPU is idle for 69% of each step" in note.title
    assert "in long pauses, with the host mostly in `augment` in train.py" in gap


def test_starting_cuda_raises_no_alarm():
    (note,) = explain(starting_cuda()).findings
    assert (note.code, note.severity) == ("stalled", "note")
    assert "need not be a fault" in note.explanation


def test_work_that_the_trace_does_not_show_is_a_gap_and_no_finding():
    job = Job()
    for _ in job.steps():
        job.launch("first_of_a_graph", 30_000, call="GraphLaunch")
        job.gpu_free += 60_000
        job.wait()
    report = explain(job)
    assert report.findings == ()
    assert "work was queued but none is shown to run" in report.gaps[0]


@pytest.mark.parametrize(
    ("ids", "confidence"),
    [(["#0/3", "#0/4", "", "#0/5"], "confirmed"), (["?", "?", "", "?"], "likely")],
)
def test_recompilation(ids, confidence):
    finding = only(explain(compiling(ids)), "recompilation", "3 times", "steps 3, 4 and 6")
    assert finding.confidence == confidence
    assert finding.share == pytest.approx(1.5 / 1.7, abs=0.01)


def test_one_ranks_trace_cannot_tell_communication_from_waiting():
    finding = only(explain(rank(2)), "exposed-communication", "50%", "slower rank", "no_sync")
    assert (finding.confidence, finding.rank) == ("likely", None)


def test_communication_on_every_rank():
    report = explain(*map(rank, range(4)))
    assert only(report, "exposed-communication", "last of the 4 ranks").confidence == "confirmed"
    assert [time.rank for time in report.time.ranks] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("slow", "words"),
    [({"load": 45_000}, "slow to load its data"), ({"work": 95_000}, "computing on its GPU")],
)
def test_a_straggler_explains_the_others_communication(slow, words):
    report = explain(
        *(rank(number, **slow) if number == 2 else rank(number) for number in range(4))
    )
    finding = only(report, "straggler", words, "ranks 0-1, 3")
    assert (finding.rank, report.outcome) == (2, "degraded")
    assert finding.share == pytest.approx(0.45, abs=0.01)


def test_ranks_that_differ_a_little_are_healthy():
    assert (
        explain(*(rank(number, work=88_000 + 3000 * number) for number in range(4))).findings == ()
    )


def test_ranks_that_all_wait_for_data_blame_none():
    jobs = (rank(number, load=45_000) for number in range(4))
    assert only(explain(*jobs), "input-bound", "also happens on ranks").ranks == ()


def test_traces_of_different_jobs_are_not_compared():
    assert explain(rank(0, 2, work=85_000), rank(1, 2, work=9_000, step=10_000)).findings == ()


REAL = """
import time, torch
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader

class Slow:
    def __len__(self): return 6
    def __getitem__(self, index):
        time.sleep(0.15)
        return torch.ones(64)

def scale(x, word):
    return x * len(word)

def trace(name, batches, step, **options):
    export = lambda profiler: profiler.export_chrome_trace(name)
    with profile(schedule=schedule(wait=0, warmup=1, active=3, repeat=1), on_trace_ready=export,
                 **options) as profiler:
        for batch in batches:
            step(batch)
            profiler.step()

model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.001)

def train(batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()

trace("slow.json.gz", DataLoader(Slow()), train, with_stack=True)
trace("fast.json", [torch.ones(1024, 64)] * 5, train, profile_memory=True, with_stack=True)
compiled = torch.compile(scale, backend="eager", dynamic=False)
trace("compiled.json", ["a" * n for n in range(5)], lambda word: compiled(torch.ones(2), word))
"""


@pytest.mark.warm
def test_the_real_profiler():
    Path("train.py").write_text(REAL)
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)

    slow = api.explain("slow.json.gz")
    only(slow, "input-bound", "the training loop waits", "has no workers")
    assert (slow.time.steps, slow.time.device, slow.gaps) == (3, "cpu", ())
    assert slow.time.shares["data"] * slow.time.step_seconds >= 0.15

    fast = api.explain("fast.json")
    assert fast.findings == ()
    assert set(fast.time.shares) == {"data", "forward", "backward", "optimizer", "other"}
    assert {"Sequential_0", "Sequential_0.Linear_0"} <= {each.name for each in fast.time.modules}
    assert fast.time.lines[0].stack[-1].function == "train"
    assert fast.memory.peak_bytes == fast.memory.allocator_peak_bytes
    assert fast.memory.at_peak["activations"] >= 1024 * 512 * 4

    only(api.explain("compiled.json"), "recompilation", "3 times", "[0/3]")
