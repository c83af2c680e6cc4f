import dataclasses
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import pytest

from jobs import TORCHMEDIC, plain
from pages import HOSTILE, MIB, everything, finding, stuck
from texts import CRASH
from torchmedic.api.explaining import explain_as_page
from torchmedic.api.reporting import page, save_reports
from torchmedic.model.collectives import Collective, CollectiveCounters
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Attempt
from torchmedic.model.findings import Diagnosis, Place
from torchmedic.model.series import MetricValue, Series
from torchmedic.probe.schema.base import Origin
from torchmedic.probe.schema.curves import Curve, Point
from torchmedic.probe.schema.memory import MemoryBreakdown, MemoryLimit, MemoryUse, Variable
from torchmedic.probe.schema.numerics import NonFinite
from torchmedic.probe.schema.positions import CollectiveCall, Position, ProcessGroup
from torchmedic.probe.schema.replicas import RankTiming, TimingWindow
from torchmedic.reports import html, phrases
from torchmedic.reports.html import as_html
from torchmedic.reports.markdown import as_markdown


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.words, self._hidden = source, [], [], False
        self.feed(source)
        self.text = " ".join("".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.words.append(" " * (tag in ("td", "th", "small", "li")))
        self._hidden = tag in ("script", "style")

    def handle_data(self, data):
        self.words.append("" if self._hidden else data)

    @property
    def figures(self):
        return msgspec.json.decode(re.search(r'id="figures">(.*)</script>', self.source)[1])


def shown(facts, *findings, outcome="failed"):
    return Page(html.as_html(Diagnosis(outcome=outcome, findings=findings), Evidence(facts)))


def test_a_fragment_has_no_script_and_styles_only_itself():
    fragment = Page(html.as_fragment(everything(HOSTILE)[0]))
    assert not {"script", "img", "a"} & set(fragment.tags)
    assert "<script>window.ran=1</script>" in fragment.text
    rules = re.sub(
        r"/\*.*?\*/|@media[^{]*{", "", re.search("(?s)<style>(.*?)</", fragment.source)[1]
    )
    selectors = re.findall(r"([^{}]+){", rules)
    assert selectors and all(each.strip().startswith(".torchmedic") for each in selectors)


def test_a_page_without_charts_is_small_and_keeps_its_tables():
    bare = Page(html.as_html(*everything("encoder"), charts=False))
    assert "script" not in bare.tags and len(bare.source) < 200_000
    for words in ("By line", "By module", "By kernel", "Largest at the peak", "40.0 MiB reserved"):
        assert words in bare.text


def test_the_lines_around_a_place_are_shown_unless_it_was_edited():
    Path("train.py").write_text('api_key = "s3cret"\nfor x in data:\n    loss = f(x)\n    step()\n')

    def text(code):
        found = finding(location=Place(file="train.py", line=3, code=code))
        return page(Diagnosis(outcome="failed", findings=(found,)), Evidence()).decode()

    assert "for x in data:" in text("loss = f(x)") and "step()" in text("loss = f(x)")
    assert "s3cret" not in text("loss = f(x)")
    assert "for x in data:" not in text("loss = g(x)") and "loss = g(x)" in text("loss = g(x)")


def test_the_grid_of_4096_ranks_is_small_and_shows_who_is_missing():
    grid = shown(stuck(4096, 3001), finding(code="stalled", ranks=(3001,)), outcome="hung")
    assert "ranks 0-3000, 3002-4095 broadcast finished all_reduce waiting train.py:23" in grid.text
    assert "rank 3001 broadcast finished not started" in grid.text
    assert len(grid.source) < 150_000


def test_the_grid_keeps_the_rank_at_fault_when_every_rank_stands_apart():
    def position(rank):
        calls = (CollectiveCall(operation=f"call{rank}", group="0", sequence=1),)
        groups = (ProcessGroup(name="0", reached=1),)
        return Position(origin=Origin(ranks=(rank,)), pending=calls, groups=groups)

    grid = shown(map(position, range(4096)), finding(code="stalled", ranks=(4000,)))
    assert "rank 4000 call4000 a different call" in grid.text
    assert "4,076 more ranks not shown" in grid.text and grid.tags.count("tr") == 21


def test_a_stall_that_passed_is_not_drawn_for_a_later_fault():
    passed = [dataclasses.replace(each, recovered=True) for each in stuck(4, 1)]
    assert "Ranks by collective" in shown(passed, finding(code="straggler", ranks=(1,))).text
    assert "Ranks by collective" not in shown(passed, finding(code="disk-full")).text


def test_a_watchdogs_lines_make_a_grid():
    facts = [
        Collective(operation="ALLREDUCE", sequence=7, group="0", origin=Origin(ranks=(0, 1))),
        Collective(operation="ALLREDUCE", sequence=7, origin=Origin(ranks=(3,))),
        CollectiveCounters(enqueued=6, completed=6, origin=Origin(ranks=(2,))),
    ]
    text = shown(facts, finding(code="collective-timeout", ranks=(2,))).text
    assert "ranks 0-1, 3 ALLREDUCE waiting rank 2 not started" in text


def test_an_explosion_is_cut_off_and_shown_close_up():
    losses = [1.0] * 295 + [1e3, 1e6, 1e12, 1e24, 1e36]
    written = Curve(points=tuple(Point(step, 1, 1, 1, step) for step in range(280)))
    history = tuple((step, losses[step], 0.1) for step in range(100, 300))
    facts = [written, NonFinite(what="gradients", history=history)]
    whole, close_up = shown(facts, finding(step=300)).figures
    assert whole["data"][0]["y"] == losses  # though the job was killed before its last write
    assert whole["layout"]["yaxis"]["range"][1] < 2 < 36 < close_up["layout"]["yaxis"]["range"][1]
    assert whole["layout"]["shapes"][0]["x0"] == close_up["layout"]["shapes"][0]["x0"] == 300


def test_a_few_readings_load_no_library():
    few = Curve(points=tuple(Point(step, 1, 1, 1, step) for step in range(3)))
    earlier = (MetricValue(value="0.52", step=10), MetricValue(value="88.1", step=20))
    onset = MetricValue(value="nan", step=30)
    table = shown(
        [few, Series(name="loss", quantity="loss", onset=onset, earlier=earlier)], finding()
    )
    assert "step 10 20 30 loss 0.52 88.1 nan" in table.text and "script" not in table.tags


def test_a_leak_shows_its_growth_and_its_holder():
    footprint = MemoryUse(
        used=900 * MIB,
        history=((0, 300 * MIB), (50, 600 * MIB), (100, 900 * MIB)),
        room=MemoryLimit(free=MIB, limit=1024 * MIB, kind="cgroup"),
        breakdown=MemoryBreakdown(
            parameters=100 * MIB, variables=(Variable(name="losses", bytes=300 * MIB),)
        ),
    )
    leak = shown([footprint], finding(code="memory-leak"))
    assert leak.figures[0]["data"][0]["y"] == [300, 600, 900]
    assert leak.figures[0]["layout"]["shapes"][0]["y0"] == 1024
    assert "300 MiB 75% losses" in leak.text
    assert "Memory" not in shown([footprint], finding(code="shape-mismatch")).text


def test_a_straggler_is_set_beside_the_other_ranks():
    def pace(rank):
        working = 9.0 if rank == 5 else 2.0
        spent = TimingWindow(steps=10, seconds=10, working=working, loading=0, waiting=10 - working)
        return RankTiming(
            world=64, stack_samples=100, windows=(spent,), origin=Origin(ranks=(rank,))
        )

    text = shown(map(pace, range(64)), finding(code="straggler", ranks=(5,))).text
    assert "rank 5 1.00 s ranks 0-4, 6-63 1.00 s" in text


def test_a_failure_to_render_costs_only_the_page(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHMEDIC_STRICT")
    diagnosis, evidence = everything("encoder")
    monkeypatch.setattr(html.timing, "icicle", lambda *_: 1 / 0)
    assert save_reports(tmp_path, diagnosis, evidence) == str(tmp_path / "report.html")
    text = Page(Path("report.html").read_text()).text
    assert "a picture could not be drawn" in text and "Largest at the peak" in text

    monkeypatch.setattr(html, "render", lambda *_, **__: 1 / 0)
    assert save_reports(tmp_path, diagnosis, evidence) == str(tmp_path / "report.json")
    assert not Path("report.html").exists()


@pytest.mark.parametrize("form", ["text", "html"])
def test_only_a_page_imports_what_pages_need(form):
    command = [TORCHMEDIC[0], "-X", "importtime", *TORCHMEDIC[1:], "explain", "--format", form, "-"]
    result = plain(*command, input=CRASH)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.status == 1 and "plotly" not in imported
    assert ("jinja2" in imported) == result.stdout.startswith("<!doctype html>") == (form == "html")


def test_a_timeline_that_nothing_judged_claims_no_verdict():
    diagnosis = Diagnosis(outcome="unknown", memory=everything("activations")[0].memory)
    page = as_html(diagnosis, Evidence(), charts=False)
    assert "Memory timeline" in page and "No fault found" not in page


def test_several_runs_get_a_verdict_each_and_only_one_is_drawn():
    stored = Path(__file__).parents[1] / "fixtures" / "format-1"
    for name in ("nan", "deadlock"):
        shutil.copytree(stored / name, name)
    diagnosis, content = explain_as_page("deadlock", "nan")
    text, markdown = Page(content.decode()).text, as_markdown(diagnosis)
    for outcome, line in phrases.verdicts(diagnosis.sources):
        assert f"{outcome} {line}" in text and f"- **{outcome}** {line}" in markdown
    for each in diagnosis.findings:
        assert f"{each.source} {each.confidence}" in text
        assert f"{each.confidence.capitalize()}, {each.source}," in markdown
    drawn = diagnosis.sources[0].source
    alone = explain_as_page(drawn)[1]
    assert f"What follows shows only {drawn}." in text
    assert content.partition(b"<section")[2] == alone.partition(b"<section")[2] != b""


def test_the_curve_is_that_of_the_attempt_at_fault():
    def attempt(number, steps):
        origin = Origin(attempt=number, live=True)
        points = tuple(Point(step, 1.0, 1.0, 1.0, step, None) for step in range(steps))
        return Curve(points=points, origin=origin), Attempt(origin=origin)

    found = finding(step=11, source="command 2 of 2")
    evidence = Evidence([*attempt(0, 50), *attempt(1, 12)])
    content = page(Diagnosis(outcome="failed", findings=(found,)), evidence).decode()
    [figure] = json.loads(re.search(r'id="figures">(.*)</script>', content)[1])
    assert figure["data"][0]["x"] == list(range(12))
    assert "shows only command 2 of 2" in content
