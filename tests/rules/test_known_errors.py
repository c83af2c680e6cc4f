"""Runs the example of every entry in the errors.toml files."""

import re
from pathlib import Path

import pytest

from torchmedic import api
from torchmedic.analysis.cuda import error_names
from torchmedic.analysis.known_errors import KnownError
from torchmedic.diagnosis.rule_loading import all_rules, check_example

ENTRIES = [
    pytest.param(rule.code, entry, id=f"{rule.code}/{entry.anchors[0]}")
    for rule in all_rules()
    for entry in rule.known_errors
]


@pytest.mark.parametrize(("code", "entry"), ENTRIES)
def test_an_entry_explains_its_own_example(code, entry, monkeypatch):
    check_example(entry)
    fill, marker = KnownError.fill, "[this entry] "

    def fill_and_mark(self, error):
        match = fill(self, error)
        return match._replace(title=marker * (self == entry) + match.title)

    monkeypatch.setattr(KnownError, "fill", fill_and_mark)
    Path("job.log").write_text(entry.example + "\n")
    [finding] = api.explain("job.log").findings
    assert (finding.code, finding.confidence) == (code, entry.confidence)
    assert finding.title.startswith(marker), "an entry above this one, or the rule, answered"


@pytest.mark.parametrize(("code", "entry"), ENTRIES)
def test_a_title_that_guesses_is_not_confirmed(code, entry):
    is_a_guess = re.search(r"\b(?:likely|probably|usually|most often|seems?)\b", entry.title)
    assert not (is_a_guess and entry.confidence == "confirmed")


@pytest.mark.parametrize("pattern", [error_names.BUSY, error_names.NO_GPU])
def test_the_cuda_errors_that_other_rules_leave_alone_have_an_entry(pattern):
    assert pattern in {entry.regex for rule in all_rules() for entry in rule.known_errors}
