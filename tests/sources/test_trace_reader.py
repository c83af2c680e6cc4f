import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchmedic import api
from torchmedic.model.errors import TorchmedicError
from torchmedic.probe.schema.profile import Timing
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.trace import read_trace, stream
from torchmedic.sources.trace.span_arrays import SpanUnion
from trace_jobs import AUTOGRAD, MAIN, SINGLE, Job, loading

JOB = loading()
DOCUMENT, TEXT = JOB.document(), JOB.text()


def explain(content, **options):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    Path("trace").write_bytes(content)
    return api.explain("trace", **options)


def assert_is_the_job(report):
    assert report.time.step_seconds == pytest.approx(0.1, rel=0.01)
    assert report.time.shares["data"] == pytest.approx(0.3, abs=0.005)
    assert report.time.shares["compute"] == pytest.approx(0.7, abs=0.005)
    assert [finding.code for finding in report.findings] == ["input-bound"]


def with_events(events):
    return {**DOCUMENT, "traceEvents": events}


FORMS = {
    "plain": TEXT,
    "gzip": gzip.compress(TEXT),
    "2021": JOB.document(old=True),
    "rocm": loading(job=Job("hip")).text(),
    "no marks": loading(marked=False).text(),
    "bare array": JOB.events,
    "compact": JOB.text(separators=(",", ":")),
    "sorted keys": JOB.text(sort_keys=True, indent=4),
    "events first": {"traceEvents": JOB.events, **DOCUMENT},
    "windows": JOB.text(indent="\t").decode().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.decode().encode("utf-16"),
    "reversed": with_events(JOB.events[::-1]),
    "times as text": with_events([{**e, "ts": str(e["ts"])} for e in JOB.events]),
    "long header": {"distributedInfo": {"pg_config": ["x" * 3_000_000]}, **DOCUMENT},
    "broken header": TEXT.replace(b'"schemaVersion": 1', b'"cmd": "say "hi""', 1),
    "trailing comma": TEXT.replace(b'}], "traceName', b'},\n], "traceName'),
    "nested objects": with_events([{"x": [{"a": "}, {"}, {"b": 1}], **e} for e in JOB.events]),
    "infinity": TEXT.replace(b'"device": 0', b'"blocks per SM": inf, "group": , "device": 0'),
    "quotes in a name": TEXT.replace(b"aten::linear", b'aten::"linear'),
    "path in a name": TEXT.replace(b"aten::linear", b"aten::C:\\Users\\x\xff"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figures(form):
    report = explain(FORMS[form])
    assert_is_the_job(report)
    assert report.gaps == ()
    assert sum(report.time.shares.values()) == pytest.approx(1)


def test_standard_input_with_progress(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FORMS["gzip"])))
    seen = []
    assert_is_the_job(api.explain("-", progress=lambda done, total: seen.append(done)))
    assert seen[-1] == len(FORMS["gzip"])


@settings(max_examples=40)
@given(st.sampled_from(["plain", "nested objects", "infinity", "sorted keys"]), st.integers(1, 900))
def test_where_the_chunks_end_changes_nothing(form, size):
    text = FORMS[form] if isinstance(FORMS[form], bytes) else json.dumps(FORMS[form]).encode()
    whole = [event for events in stream.EventStream([text]) for event in events]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "SLICE_BYTES", size)
        pieces = stream.EventStream(text[at : at + size] for at in range(0, len(text), size))
        assert [event for events in pieces for event in events] == whole
    assert len(whole) == len(JOB.events)
    assert (pieces.cut_short, pieces.damaged) == (False, 0)
    assert pieces.header.devices[0].name == "NVIDIA A100"


@settings(max_examples=150)
@given(st.integers(0, len(TEXT)), st.binary(max_size=3), st.integers(0, 300) | st.just(len(TEXT)))
def test_damage_anywhere_is_read_or_refused(at, junk, lost):
    try:
        evidence = read_trace([TEXT[:at] + junk + TEXT[at + lost :]], "trace", ReadOptions())
    except TorchmedicError:
        return
    for timing in evidence.of(Timing):
        assert sum(timing.time.shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("pack", [bytes, lambda text: gzip.compress(text, 0)])
def test_a_cut_trace_is_read_as_far_as_it_goes(pack):
    content = pack(loading(count=10).text())
    report = explain(content[: len(content) * 2 // 3])
    assert_is_the_job(report)
    assert report.time.steps == 6
    assert any("the trace is cut short" in gap for gap in report.gaps)


@pytest.mark.parametrize("kept", [0.1, 0.4, 0.7])
def test_kernels_that_were_cut_off_are_not_idle_time(kept):
    """Kineto writes the GPU's events last."""
    job = Job()
    for _ in job.steps(8):
        for _ in range(150):
            job.operator(length=40, host=30)
    host = [event for event in job.events if event["cat"] not in ("kernel", "cuda_runtime")]
    device = [event for event in job.events if event["cat"] in ("kernel", "cuda_runtime")]
    report = explain(json.dumps(host + device[: int(len(device) * kept)]).encode()[:-9])
    assert report.findings == ()
    assert report.time.shares.get("idle", 0) < 0.05


def test_a_damaged_event_costs_only_itself():
    report = explain(TEXT.replace(b'"ph": "X"', b'"ph": ]"X"', 1))
    assert report.time.steps == 4
    assert report.gaps == ("trace: skipped 1 damaged event",)


def test_a_lost_brace_does_not_swallow_the_events_after_it():
    assert_is_the_job(explain(TEXT.replace(b"}},", b"},", 1)))


def test_the_time_between_a_schedules_cycles_is_no_step():
    job = loading(count=3)
    job.now += 5_000_000
    assert_is_the_job(explain(loading(job=job, first=20).text()))


def test_a_gap_that_every_rank_has_is_said_once():
    for number in range(5):
        Path(f"rank{number}.json").write_bytes(TEXT.replace(b'"ph": "X"', b'"ph": ]"X"', 1))
    report = api.explain(".")
    assert report.gaps == ("./rank0.json, ./rank1.json and 3 more: skipped 1 damaged event",)
    assert [time.rank for time in report.time.ranks] == [0, 1, 2, 3, 4]


def test_the_step_that_the_profiler_leaves_open_is_none():
    job = loading()
    job.spend("ProfilerStep#7", 50)
    assert explain(job.text()).time.steps == 4


def test_without_marks_or_an_optimizer_the_trace_is_one_step():
    job = Job()
    job.operator(length=5000)
    report = explain(job.text())
    assert report.time.steps is None
    assert report.time.step_seconds == pytest.approx(0.005, rel=0.02)
    assert "marks no steps" in report.gaps[0]


def test_gpu_figures():
    job = Job()
    for _ in job.steps(10):
        job.operator(length=50_000)
        job.collective(10_000, overlapped=True)
        job.collective(30_000)
        job.wait("aten::to", length=10_000)
        job.now += 10_000
    time = explain(job.text()).time
    expected = {"compute": 0.5, "data": 0, "communication": 0.3, "copies": 0.1, "idle": 0.1}
    assert time.shares == pytest.approx(expected, abs=0.005)
    expected = {"idle": 0.091, "compute": 0.505, "non_compute": 0.404, "overlap": 0.25}
    assert time.gpu == pytest.approx(expected, abs=0.005)
    assert time.device == "NVIDIA A100"
    assert [(k.name, k.operator, k.calls) for k in time.kernels[:2]] == [
        ("sgemm", "aten::mm", 1),
        ("ncclDevKernel_Generic", "nccl:all_reduce", 2),
    ]


def test_a_backlog_from_before_the_trace_is_not_idle_time():
    job = Job()
    job.gpu_free += 300_000
    for _ in job.steps():
        job.train(100_000)
    time = explain(job.text()).time
    assert time.step_seconds == pytest.approx(0.1, rel=0.01)
    assert time.shares["compute"] > 0.99


def test_backward_kernels_are_charged_to_the_forward_module_and_line():
    job = Job()
    frames = ["nn.Module: Net_0", "transformers/trainer.py(9): step", "nn.Module: Linear_1"]
    for step in job.steps():
        with (
            job.span(frames[0], "python_function"),
            job.span("models/net.py(12): forward", "python_function"),
            job.span(frames[1], "python_function"),
        ):
            job.operator("aten::relu", 1000, **{"Sequence number": 2 * step})
            with job.span(frames[2], "python_function"):
                job.operator("aten::linear", 3000, **{"Sequence number": 2 * step + 1})
        job.backward(6000, 2 * step + 1)
    time = explain(job.text()).time
    modules = {module.name: module.seconds for module in time.modules}
    assert modules == pytest.approx({"Net_0": 0.010, "Net_0.Linear_1": 0.009})
    assert [(site.file, site.line) for site in time.lines[0].stack] == [("models/net.py", 12)]
    assert (time.kernels[0].operator, time.kernels[0].module) == ("aten::mm", "Net_0.Linear_1")


@pytest.mark.parametrize("addresses", [True, False])
def test_memory_at_the_peak(addresses):
    job = Job()
    for _ in job.steps(2):
        with job.span(SINGLE):
            job.allocate(10, 1, 1010)
        with job.span("aten::linear", "cpu_op", **{"Sequence number": 0}):
            job.allocate(300, 2, 1310)
        job.thread = AUTOGRAD
        job.spend("autograd::engine::evaluate_function: SumBackward0", 10, "cpu_op")
        job.now += 5000  # a pause does not end the pass
        with job.span("autograd::engine::evaluate_function: MmBackward0", "cpu_op"):
            job.allocate(50, 3, 1360)
            job.allocate(7, 4, 1367)
            job.allocate(-7, 4, 1360)
            job.allocate(-300, 2, 1060)
        job.thread = MAIN
        job.now += 5000
        job.allocate(-50, 3, 1010)
        job.allocate(-10, 1, 1000)
    text = job.text()
    if not addresses:
        text = text.replace(b'"Addr"', b'"a"').replace(b'"Total Allocated"', b'"b"')
    report = explain(text)
    at_peak = {name: size for name, size in report.memory.at_peak.items() if size}
    other = 1007 if addresses else 7
    assert at_peak == {"inputs": 10, "activations": 300, "gradients": 50, "other": other}
    assert report.memory.device == "cuda:0"
    assert (300, "aten::linear") in [(held.bytes, held.name) for held in report.memory.largest]
    assert any("not counted" in gap for gap in report.gaps) != addresses


def test_the_autograd_profilers_own_format():
    spans = [("aten::linear", 0, 900), ("aten::addmm", 10, 800), ("AddmmBackward", 1000, 3000)]
    report = explain(
        [
            {"name": name, "ph": "X", "ts": ts, "dur": dur, "tid": 1, "pid": "CPU functions"}
            for name, ts, dur in spans
        ]
    )
    assert report.time.shares["backward"] == pytest.approx(0.75)


def test_another_programs_trace_is_refused():
    event = {"ph": "X", "cat": "v8", "name": "GC", "pid": 1, "tid": 1, "ts": 0, "dur": 5}
    with pytest.raises(TorchmedicError, match="without any of PyTorch's operators"):
        explain({"traceEvents": [event]})


def test_a_log_that_starts_with_json_is_still_a_log():
    config = json.dumps({"note": '"traceEvents": []', "distributedInfo": {"rank": 0}})
    crash = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nKeyError: 1\n'
    assert explain(f"{config}\n{crash}".encode()).outcome == "failed"


def test_a_log_does_not_import_the_trace_reader():
    Path("job.log").write_text("step 1\n")
    code = "import sys, torchmedic; torchmedic.explain('job.log'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torchmedic.sources.paths" in modules
    assert "torchmedic.sources.trace.reader" not in modules


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=8).map(
    lambda pairs: sorted((start, start + length) for start, length in pairs)
)


@given(SPANS, SPANS, st.integers(0, 50), st.integers(0, 50))
def test_span_unions_agree_with_sets(first, second, start, length):
    def moments(spans):
        return {moment for span in spans for moment in range(*span) if 0 <= moment - start < length}

    window = start, start + length
    assert SpanUnion(first, second).within(*window) == len(moments(first) | moments(second))
    rest = SpanUnion(first).without(SpanUnion(second))
    assert rest.within(*window) == len(moments(first) - moments(second))
