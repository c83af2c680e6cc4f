import sys

from torchmedic.analysis import error_matches
from torchmedic.analysis.error_matches import line_matches, raised_matches
from torchmedic.analysis.known_errors import KnownError
from torchmedic.diagnosis.judge import judge
from torchmedic.diagnosis.rule_loading import all_rules
from torchmedic.model.evidence import Evidence
from torchmedic.model.facts import Line
from torchmedic.model.settings import Settings
from torchmedic.probe.schema.errors import Raised

if sys.version_info >= (3, 11):
    from re import _parser as regex_parser
else:
    import sre_parse as regex_parser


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


def _is_one_letter(members):
    literal = all(kind is regex_parser.LITERAL for kind, _ in members)
    return literal and len({chr(value).casefold() for _, value in members}) == 1


def always_holds(parsed, anchors):
    """Whether every match of a parsed pattern holds one of the anchors, by its literals."""
    run = ""
    for index, (kind, value) in enumerate(parsed):
        if kind is regex_parser.IN and _is_one_letter(value):  # such as [Ee]
            kind, value = value[0]
        if kind is regex_parser.LITERAL:
            run += chr(value).casefold()
            if any(anchor in run for anchor in anchors):
                return True
        elif kind in (regex_parser.SUBPATTERN, regex_parser.BRANCH):
            before = [(regex_parser.LITERAL, ord(letter)) for letter in run]
            choices = [value[-1]] if kind is regex_parser.SUBPATTERN else value[1]
            rest = list(parsed)[index + 1 :]
            return all(always_holds([*before, *choice, *rest], anchors) for choice in choices)
        else:
            run = ""
    return False


def test_no_rules_anchors_hide_a_match_of_its_patterns(monkeypatch):
    patterns = {entry for rule in all_rules() for entry in rule.known_errors}
    possible = error_matches._possible

    def record(given, folded):
        patterns.update(each for each in given if not isinstance(each, str))
        return possible(given, folded)

    monkeypatch.setattr(error_matches, "_possible", record)
    for fact in (Line(text="nothing known"), Raised(type="KeyError", message="1")):
        judge(Evidence([fact]), Settings())
    assert any(isinstance(each, error_matches.AnchoredPattern) for each in patterns)
    unanchored = [
        each.regex
        for each in patterns
        if not always_holds(regex_parser.parse(each.regex), [a.casefold() for a in each.anchors])
    ]
    assert not unanchored, "\n".join(unanchored)
