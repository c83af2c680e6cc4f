from pathlib import Path

from torchmedic.probe.schema.base import FILE_KINDS
from torchmedic.probe.watchers.training import checks


def test_each_file_has_one_check_with_a_fact_file_of_its_own():
    found = checks.find_checks()
    files = sorted(path.stem for path in Path(checks.__file__).parent.glob("[!_]*.py"))
    assert sorted(check.__module__.rpartition(".")[2] for check in found) == files
    assert len({FILE_KINDS[check.fact_type] for check in found}) == len(files)
