import cProfile
import io
import marshal
import pstats

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchmedic import api
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.profiles import Hotspot
from torchmedic.sources import hotspots, isolation
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.pstats_file import is_pstats, read_pstats
from torchmedic.sources.text import read_log

OPTIONS = ReadOptions()
PREFIXES = ["", "[rank3]: ", "> ", "[default0]:", "[1,2]<stdout>:"]
REPR = ("/env/site-packages/torch/_tensor.py", 558, "__repr__")
PRINT = ("~", 0, "<built-in method builtins.print>")
STEP = ("/job/train.py", 40, "step")
STATS = {
    REPR: (900, 900, 6.0, 6.0, {PRINT: (900, 900, 6.0, 6.0)}),
    PRINT: (900, 900, 0.0, 6.0, {STEP: (900, 900, 0.0, 6.0)}),
    STEP: (1, 1, 4.0, 10.0, {}),
}


@pytest.fixture(autouse=True)
def _end_the_child():
    with isolation.closing():
        yield


def rows_in(text):
    return read_log(io.BytesIO(text.encode()), "job.log", OPTIONS).of(Hotspot)


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@pytest.fixture
def profile():
    with cProfile.Profile() as profiler:
        sorted(map(fibonacci, range(10)))
    return profiler


def test_printed_and_saved_profiles_give_the_same_calls(profile, tmp_path):
    text = io.StringIO()
    pstats.Stats(profile, stream=text).print_stats()
    profile.dump_stats("run.prof")
    data = (tmp_path / "run.prof").read_bytes()
    assert is_pstats(data[:16])
    saved = {row.name: row.calls for row in read_pstats(data, "run.prof", OPTIONS).of(Hotspot)}
    assert saved == {row.name: row.calls for row in rows_in(text.getvalue())}
    assert saved["fibonacci"] == 276
    assert saved["{built-in method builtins.sorted}"] == 1


def test_a_saved_profile_names_the_users_function(tmp_path):
    (tmp_path / "run.prof").write_bytes(marshal.dumps(STATS))
    [finding] = api.explain("run.prof").findings
    assert finding.code == "tensor-printing"
    assert "60%" in finding.title
    assert (finding.location.file, finding.location.line) == ("/job/train.py", 40)


def test_a_table_that_torch_prints_is_read():
    torch = pytest.importorskip("torch")
    with torch.profiler.profile(profile_memory=True) as profiler:
        for batch in torch.utils.data.DataLoader(torch.ones(12, 3), batch_size=2):
            batch.sum().item()
    averages = profiler.key_averages()
    rows = {row.name: row for row in rows_in(averages.table(row_limit=-1))}
    [item] = [event for event in averages if event.key == "aten::item"]
    assert rows["aten::item"].calls == item.count
    assert rows["aten::item"].seconds == pytest.approx(item.cpu_time_total / 1e6, abs=1e-3)
    assert any(name.startswith("enumerate(DataLoader)") for name in rows)


figures = st.lists(st.tuples(st.integers(1, 10**9), st.integers(0, 10**7)), min_size=1, max_size=20)


@given(figures, st.sampled_from(PREFIXES), st.sampled_from([" ", "    ", "\t"]))
def test_function_rows_survive_prefixes_and_spacing(figures, prefix, gap):
    lines = ["5 function calls in 12.500 seconds"]
    for number, (calls, ms) in enumerate(figures):
        times = [f"{ms / 1000:.3f}", "0.000"] * 2
        lines.append(gap.join([f"{calls}/1", *times, f"C:\\My Code\\m.py:7(f{number})"]))
    rows = rows_in("".join(f"{prefix}{line}\n" for line in lines))
    assert {row.name: (row.calls, round(row.seconds * 1000)) for row in rows} == {
        f"f{number}": pair for number, pair in enumerate(figures)
    }
    assert {(row.file, row.profile.seconds) for row in rows} == {("C:/My Code/m.py", 12.5)}


@given(
    figures, st.sampled_from(PREFIXES), st.sampled_from(["", "0 b  -1.50 Kb  ", "1.0us  0.00%  "])
)
def test_operator_rows_survive_prefixes_and_extra_columns(figures, prefix, extra):
    lines = ["Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  # of Calls"]
    for number, (calls, ms) in enumerate(figures):
        lines.append(
            f"aten::op{number}  1.00%  2.000us  3.00%  {ms}.000ms  4.000us  {extra}{calls}"
        )
    rows = rows_in("".join(f"{prefix}{line}\n" for line in lines))
    assert {row.name: (row.calls, round(row.seconds * 1000)) for row in rows} == {
        f"aten::op{number}": pair for number, pair in enumerate(figures)
    }


def test_only_the_slowest_rows_and_a_limited_number_of_tables_are_kept():
    row = "1 0.001 0.001 {0}.000 0.001 m.py:1(f{0})\n"
    kept = rows_in("".join(map(row.format, range(5 * hotspots.MAX_ROWS))))
    assert len(kept) == hotspots.MAX_ROWS
    assert min(row.seconds for row in kept) == 4 * hotspots.MAX_ROWS
    table = "2 function calls in 1.000 seconds\n" + row.format(1)
    assert len(rows_in(table * 3 * hotspots.MAX_TABLES)) == hotspots.MAX_TABLES


@given(st.integers(3, len(marshal.dumps(STATS)) - 1), st.binary(max_size=6), st.booleans())
def test_a_damaged_profile_is_read_or_refused(at, junk, cut):
    whole = marshal.dumps(STATS)
    data = whole[:at] + junk + (b"" if cut else whole[at + len(junk) :])
    try:
        rows = read_pstats(data, "run.prof", OPTIONS).of(Hotspot)
    except TorchmedicError as error:
        assert str(error).startswith("run.prof: ")
    else:
        assert len(rows) <= len(STATS)


@pytest.mark.parametrize(
    "value",
    [
        marshal.dumps(compile("print('ran')", "x", "exec")),
        b"(\xff\xff\xff\x7f",
        b"u\xff\xff\xff\x7f",
        b"l\xff\xff\xff\x7f",
        b")\x01" * 10_000,
        b"r\x00\x00\x00\x00",
    ],
    ids=["code", "huge tuple", "huge text", "huge number", "deep", "cycle"],
)
def test_what_no_profile_holds_is_refused(value):
    with pytest.raises(TorchmedicError, match=r"^run\.prof: .*profile"):
        read_pstats(b"\xfb" + marshal.dumps(STEP, 2) + value + b"0", "run.prof", OPTIONS)


LEADS = ["2025-01-02 03:04:05,678 - fit - INFO - ", "[03:04:05] ", "INFO:root:"]


@pytest.mark.parametrize(
    ("lead", "headed"), [*((lead, False) for lead in LEADS), ("I0102 7 fit.py:31] ", True)]
)
def test_rows_behind_a_logger_prefix_keep_their_names(lead, headed):
    lines = [
        "Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  # of Calls",
        "aten::item  50.00%  2.000s  50.00%  2.000s  2.000ms  1000",
        "|  Action  |  Mean duration (s)  |  Num calls  |  Total time (s)  |  Percentage %  |",
        "|  run_training_epoch  |  4.0  |  2  |  8.0  |  80.0  |",
    ]
    text = "".join(f"{lead}{line}\n" for line in (lines if headed else lines[1::2]))
    assert {row.name for row in rows_in(text)} == {"aten::item", "run_training_epoch"}
