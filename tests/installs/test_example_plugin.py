"""Installs examples/plugin with pip, without a network, and uses it as a team would."""

import json
import os
import sys
from pathlib import Path

import pytest

import jobs

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plugin"
MISSES = "".join(f"acme-store: cache miss for shard-{name}.tar\n" for name in "abc")
STEPS = "".join(f"step {step} loss 0.5\n" for step in range(1, 20))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    done = jobs.plain(sys.executable, "-m", "pip", "install", *offline, "-t", folder, EXAMPLE)
    assert done.status == 0, done.stderr
    return folder


@pytest.fixture(autouse=True)
def _on_the_path(installed, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)


def explain(text, *flags):
    Path("job.log").write_text(text)
    done = jobs.plain(*jobs.TORCHMEDIC, "explain", "--format", "json", *flags, "job.log")
    return json.loads(done.stdout)["findings"]


def test_its_codes_are_listed_with_their_manual_pages():
    index = jobs.plain(*jobs.TORCHMEDIC, "codes")
    assert "acme\n  acme-cold-cache " in index.stdout
    assert index.stderr == ""
    page = jobs.plain(*jobs.TORCHMEDIC, "codes", "acme-token-expired").stdout
    assert page.startswith("acme-token-expired (acme)\n\nThe job's token")


def test_the_scanner_finds_its_rules_anchor_and_the_code_can_be_ignored():
    [finding] = explain(MISSES + STEPS)
    assert finding["title"] == "3 shards were not in the node's cache"
    assert explain(MISSES + STEPS, "--ignore", "acme-cold-cache") == []


def test_the_scanner_finds_its_messages_anchor_above_another_error():
    findings = explain("acme-store: token expired for ada\n" + STEPS + "KeyError: 'image'\n")
    assert [each["code"] for each in findings] == ["acme-token-expired", "other-exception"]


def test_it_adds_a_message_to_a_built_in_code():
    [finding] = explain("OSError: acme-store: bucket is over its limit\n")
    assert (finding["code"], finding["title"]) == ("disk-full", "the team's bucket is full")


def test_its_message_explains_a_watched_job():
    job = jobs.script('raise PermissionError("acme-store: token expired for ada")\n')
    finding = jobs.watched(sys.executable, job).finding
    assert finding["title"] == "ada's token for the data store has expired"
    assert finding["location"]["line"] == 1


@pytest.mark.parametrize("name", ["acme_rules/errors.toml", "acme_rules/cold_cache.py"])
def test_the_docs_show_its_files_as_they_are(name):
    assert (EXAMPLE / name).read_text() in (ROOT / "docs" / "extending.md").read_text()
