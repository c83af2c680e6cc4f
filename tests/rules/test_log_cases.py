import json
import re
from pathlib import Path

import pytest

import known_cases
from torchmedic import api
from torchmedic.reports.json_report import as_json


@pytest.mark.parametrize("case", known_cases.load("log"))
def test_log_is_diagnosed(case):
    path = Path(case.get("file", "job.log"))
    path.write_bytes(known_cases.content(case))
    report = json.loads(as_json(api.explain(path)))
    known_cases.check(case, report)
    for finding in report["findings"]:
        is_a_guess = re.search(
            r"\b(?:likely|probably|usually|most often|seems?)\b", finding["title"]
        )
        assert not (is_a_guess and finding["confidence"] == "confirmed")
