"""A faulty plug-in costs a gap that names it, and never the diagnosis."""

import sys
from pathlib import Path

import pytest

from torchmedic import api, cli
from torchmedic.diagnosis.rule_loading import load_rules

LOG = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (32x576 and 400x120)\n"
IMPORTS = "from torchmedic.rules import Line, Raised, claim, rule\n"
ENTRY = """[[error.disk-full]]
anchor = 'over its limit'
title = 'the bucket is full'
fix = 'Prune it.'
example = 'OSError: over its limit'
"""


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Returns a function that lays out a plug-in as an installer would."""

    def write(files, module="team_rules"):
        files = {f"team_rules/{name}": text for name, text in {"__init__.py": "", **files}.items()}
        files["team_rules-1.dist-info/METADATA"] = "Name: team-rules\nVersion: 1\n"
        files["team_rules-1.dist-info/entry_points.txt"] = f"[torchmedic.rules]\nteam = {module}\n"
        for name, text in files.items():
            path = tmp_path / "site" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")
        load_rules.cache_clear()

    monkeypatch.delenv("TORCHMEDIC_STRICT")
    Path("job.log").write_text(LOG)
    yield write
    load_rules.cache_clear()
    for name in [name for name in sys.modules if name.startswith("team_rules")]:
        del sys.modules[name]


def module(body, declaration='"team-fault"'):
    return {"fault.py": f"{IMPORTS}@rule({declaration})\ndef diagnose(evidence):\n    {body}\n"}


def errors(text):
    return {"errors.toml": text}


def claiming(fact="evidence.of(Raised)[0]", title="'a fault'", more=""):
    return module(f"yield claim({fact}, title={title}, explanation=[], fix=[], {more})")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no rule and no errors.toml"),
        ({"fault.py": "import absent_package"}, "No module named 'absent_package'"),
        ({"fault.py": "def"}, "SyntaxError"),
        ({"__init__.py": "raise SystemExit(3)"}, "SystemExit: 3"),
        (module("return []", '"shape-mismatch"'), "already defined by torchmedic"),
        (module("return []", '"Team fault"'), "lower-case words"),
        (module("return []", '"team-fault", anchors=("",)'), "length >= 4"),
        (module("return []", '"team-fault", anchors=("no comma")'), "Expected `array`"),
        (module("return []", '"team-fault", outcome="bad"'), "outcome"),
        (module("return 1 / 0"), "ZeroDivisionError"),
        (module("raise SystemExit(3)"), "SystemExit(3)"),
        (module("yield 'a fault'"), "yielded a str"),
        (claiming(fact="Line(text='made up')"), "not in the evidence"),
        (claiming(title="None"), "$.title"),
        (claiming(more="severity='fatal'"), "$.severity"),
        (errors("[[error"), "errors.toml: Expected"),
        (errors(ENTRY.replace("[[error.", "[[errors.")), "unknown field `errors`"),
        (errors(ENTRY.replace("disk-full", "disk-ful")), "the nearest is 'disk-full'"),
        (errors(ENTRY.replace("fix =", "fixes =")), "`fixes` - at `error.disk-full[0]`"),
        (errors(ENTRY.replace("OSError: over", "OSError: at")), "the example holds no anchor"),
        (errors(ENTRY + "pattern = 'over (its'"), "unterminated subpattern"),
        (errors(ENTRY + "pattern = 'under its limit'"), "does not match the example"),
        (errors(ENTRY.replace("the bucket", "{bucket}")), "has no group 'bucket'"),
        (errors("[code.disk-full]\nmanual = 'Ours.'"), "already defined by torchmedic"),
        (errors("[code.team-fault]"), "`manual` - at `code.team-fault`"),
    ],
)
def test_a_mistake_becomes_a_gap(install, files, cause):
    install(files)
    diagnosis = api.explain("job.log")
    assert [finding.code for finding in diagnosis.findings] == ["shape-mismatch"]
    [gap] = [gap for gap in diagnosis.gaps if "the plug-in team" in gap]
    assert cause in gap


def test_a_plugin_with_one_mistake_adds_nothing(install):
    before = load_rules().rules
    install({**module("return []"), **errors(ENTRY + "[[error.absent]]")})
    assert load_rules().rules == before


def test_the_code_of_a_plugin_that_failed_to_load_can_still_be_ignored(install):
    install({"fault.py": "import absent_package"})
    assert api.explain("job.log", ignore=["team-fault"]).findings


def test_the_list_of_codes_names_a_plugin_that_failed_to_load(install, capsys):
    install({}, module="absent_package")
    assert cli.main(["codes"]) == 0
    printed = capsys.readouterr()
    assert "shape-mismatch" in printed.out
    assert "the plug-in team (absent_package) was not loaded" in printed.err


def test_a_plugin_may_be_one_module(install):
    install(claiming(), module="team_rules.fault")
    assert "team-fault" in [finding.code for finding in api.explain("job.log").findings]


def test_a_files_default_scope_holds_where_an_entry_states_none(install):
    install(errors(f"default_scope = 'ending'\n{ENTRY}{ENTRY}scope = 'log'"))
    [disk_full] = [rule for rule in load_rules().rules if rule.code == "disk-full"]
    assert [entry.scope for entry in disk_full.known_errors] == ["ending", "log"]


def test_a_built_in_entry_comes_before_a_plugins(install):
    words = "optimizer got an empty parameter list"
    entry = ENTRY.replace("disk-full", "params-not-in-optimizer").replace("over its limit", words)
    install(errors(entry))
    Path("job.log").write_text(f"ValueError: {words}\n")
    [finding] = api.explain("job.log").findings
    assert (finding.title, load_rules().gaps) == ("the optimizer was given no parameters", ())


@pytest.mark.parametrize("code", [rule.code for rule in load_rules().rules])
def test_one_entry_adds_a_message_to_any_code(install, code):
    install(errors(ENTRY.replace("disk-full", code)))
    Path("job.log").write_text("OSError: over its limit\n")
    [finding] = api.explain("job.log").findings
    assert (finding.code, finding.title, finding.fix) == (code, "the bucket is full", "Prune it.")
