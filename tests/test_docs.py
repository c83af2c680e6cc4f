"""The manual keeps up with the product. `make docs` writes docs/codes.md again."""

import argparse
import dataclasses
import re
from pathlib import Path

import pytest

import torchmedic
from torchmedic import cli, probe
from torchmedic.diagnosis.rule_loading import all_rules
from torchmedic.model.findings import Diagnosis, Finding

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def codes_page():
    rules = sorted(all_rules(), key=lambda rule: (rule.group == "fallback", rule.group, rule.code))
    groups = {rule.group: [each for each in rules if each.group == rule.group] for rule in rules}
    lines = [
        "# Codes",
        "",
        "Written from the rules by `make docs`. `torchmedic codes` prints it too.",
    ]
    lines += ["", "| Group | Codes |", "|---|---|"]
    for group, members in groups.items():
        lines.append(f"| {group} | {', '.join(f'[{r.code}](#{r.code})' for r in members)} |")
    for rule in rules:
        lines += ["", f"## {rule.code}", "", rule.manual]
    return "\n".join(lines) + "\n"


def test_the_page_of_codes_is_not_stale():
    assert read("codes.md") == codes_page(), "run `make docs`"


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_is_in_the_reference(command):
    parser = argparse.ArgumentParser(add_help=False)
    cli.COMMANDS[command].configure(parser)
    [usage] = re.findall(rf"^torchmedic {command} .*(?:\n {{4,}}.*)*", read("reference.md"), re.M)
    flags = {flag for action in parser._actions for flag in action.option_strings}
    assert set(re.findall(r"--[a-z][a-z-]*", usage)) == {each for each in flags if len(each) > 2}


def test_every_field_export_and_watcher_is_in_the_reference():
    fields = [each.name for kind in (Diagnosis, Finding) for each in dataclasses.fields(kind)]
    names = [*fields, *probe.PARTS, *torchmedic.__all__]
    named = set(re.findall(r"`(?:torchmedic\.)?(\w+)", read("reference.md")))
    assert [name for name in names if name not in named] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(
        r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")
    ):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


if __name__ == "__main__":
    (ROOT / "docs" / "codes.md").write_text(codes_page(), encoding="utf-8")
