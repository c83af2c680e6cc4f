from torchmedic.analysis.error_matches import line_matches, raised_matches
from torchmedic.analysis.known_errors import KnownError
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Line
from torchmedic.probe.schema.errors import Raised


def entry(anchor, pattern=()):
    return KnownError(anchor=anchor, pattern=pattern, title="", fix="", example="")


def test_the_first_pattern_wins_over_the_first_exception_of_a_chain():
    cause = Raised(type="OSError", message="full")
    evidence = Evidence([Raised(type="OSError", message="the disk full", cause=cause)])
    [error] = raised_matches(evidence, "absent", "disk full", "full")
    assert (error.fact.message, error.match[0]) == ("the disk full", "disk full")


def test_a_pattern_whose_anchor_is_absent_is_not_compiled():
    invalid = entry("disk full", "disk full (?P<twice>a)(?P<twice>b)")
    evidence = Evidence([Raised(type="OSError", message="no memory"), Line(text="no memory")])
    assert raised_matches(evidence, invalid) == line_matches(evidence, invalid) == []


def test_an_anchor_does_not_hide_an_error_that_was_retyped_in_another_case():
    evidence = Evidence([Raised(type="OSError", message="disk FULL")])
    [error] = raised_matches(evidence, entry("Disk full"))
    assert error.match[0] == "disk FULL"
