"""Restarts in a record that does not show where each began, as under srun."""

import pytest

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Exit
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.base import Origin
from torchmedic.probe.schema.errors import Raised
from torchmedic.probe.schema.replicas import Restarted

RAISES = [
    Raised(type="KeyError", message="'lr'", origin=Origin(ranks=(0,))),
    Exit(status=1, first=True, origin=Origin(ranks=(0,))),
]


def judged(*facts, restarts, status):
    ends = [Restarted(restarts=restarts), Exit(status=status, of="job")]
    return judge(Evidence([*facts, *ends]), Settings())


@pytest.mark.parametrize(("signal", "code"), [(9, "rank-killed"), (11, "native-crash")])
def test_a_death_is_no_consequence_of_another_attempts_error(signal, code):
    died = Exit(status=-signal, first=True, origin=Origin(ranks=(1,)))
    diagnosis = judged(died, *RAISES, restarts=1, status=1)
    assert [(each.code, each.rank, each.consequences) for each in diagnosis.findings] == [
        (code, 1, ()),
        ("other-exception", 0, ()),
    ]
    assert diagnosis.outcome == "failed"
    assert "2 attempts, which are not told apart" in diagnosis.gaps[0]


def test_a_job_that_recovered_is_degraded():
    assert judged(*RAISES, restarts=1, status=0).outcome == "degraded"
