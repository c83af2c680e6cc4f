"""Hand-built cases for the reports, in which every text that a job can supply is `text`."""

from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Consequence, Diagnosis, Finding, Place, Proof, Quote
from torchmedic.model.usage import Memory, MemoryGroup, MemoryTimeline
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.curves import Curve, Point
from torchmedic.probe.schema.numerics import NonFinite
from torchmedic.probe.schema.positions import CollectiveCall, Position, ProcessGroup
from torchmedic.probe.schema.profile import SourceLine, Time, TimeSpent, Timing

MIB = 2**20
HOSTILE = (
    "</script></title></style><!--<script>window.ran=1</script>\"'><img src=x onerror=ran=1>"
    '<a href="other.html">link</a>{{7*7}}%{x}&amp;\u202e\ud800\x00\x1b[2J'
)


def finding(text="the title", code="non-finite", **fields):
    said = {"title": text, "explanation": text, "fix": text, "severity": "error"}
    return Finding(code=code, confidence="confirmed", **{**said, **fields})


def time_of(text="encoder", rank=None, data=0.4):
    sites = [SourceLine(file=f"{text}.py", line=line, code=text) for line in range(1, 60)]
    return Time(
        step_seconds=0.2,
        shares={"data": data, "forward": 0.9 - data, text: 0.1},
        steps=5,
        rank=rank,
        device=text,
        gpu={"idle": 0.3, "compute": 0.6, "non_compute": 0.1, "overlap": 0.25},
        lines=tuple(
            TimeSpent(seconds=0.04 / site.line, name=text, stack=(sites[0], site)) for site in sites
        ),
        modules=tuple(TimeSpent(seconds=0.05 / n, name=f"{text}.{n}") for n in range(1, 60)),
        kernels=tuple(TimeSpent(seconds=0.05 / n, name=text, operator=text) for n in range(1, 60)),
    )


def everything(text):
    """A case with every chart and table."""
    place = Place(file=text, line=3, function=text, code=text, label=text, span=(2, 9))
    proof = Proof(
        before=0.3, after=0.1, spread=0.01, unit=text, same_weights=True, change=text, summary=text
    )
    found = finding(
        text,
        location=place,
        related=(place,),
        module=text,
        host=text,
        step=40,
        samples=(text,),
        evidence=(Quote(text=text, source=text, line=1),),
        consequences=(Consequence(code="stalled", title=text, location=place),),
        proof=proof,
    )
    time, site = time_of(text), SourceLine(file=text, line=1, code=text)
    memory = Memory(
        peak_bytes=30 * MIB,
        at_peak={"parameters": 10 * MIB, text: 20 * MIB},
        device=text,
        largest=(MemoryGroup(bytes=20 * MIB, category=text, name=text, module=text, site=site),)
        * 20,
        reserved_bytes=40 * MIB,
        allocated_bytes=10 * MIB,
    )
    sizes = {"parameters": (10 * MIB,) * 4, text: (0, 20 * MIB, 5 * MIB, 0)}
    facts = [
        Curve(points=tuple(Point(s, 9 - s / 5, 1, 9, s, 1e-3 * s) for s in range(40))),
        NonFinite(what="gradients"),
        Timing(time=time, by_step=({"data": 0.1, text: 0.1},) * 5),
        MemoryTimeline(memory=memory, moments=(0, 1, 1, 2), sizes=sizes, step_starts=(0, 1)),
        *stuck(40, 7, text),
    ]
    diagnosis = Diagnosis(
        outcome="failed", findings=(found,), gaps=(text,), time=time, memory=memory
    )
    return diagnosis, Evidence(facts)


def stuck(world, absent, text="all_reduce"):
    """All ranks but one wait in collective 9."""
    frames = (Frame(file="train.py", line=23, code=text, own=True),)

    def position(ranks, reached, pending):
        return Position(
            origin=Origin(ranks=tuple(ranks)),
            pending=pending,
            finished=(CollectiveCall(operation="broadcast", group="0", sequence=8),),
            groups=(ProcessGroup(name="0", members=((0, world, 1),), reached=reached),),
        )

    call = CollectiveCall(operation=text, group="0", sequence=9, frames=frames)
    others = (rank for rank in range(world) if rank != absent)
    return [position(others, 9, (call,)), position([absent], 8, ())]
