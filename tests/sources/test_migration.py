"""Format 1 had other names on disk. test_stored_runs.py reads whole folders of it."""

import dataclasses
import json
import uuid
from pathlib import Path

from torchmedic.probe.schema.base import FILE_KINDS
from torchmedic.probe.schema.errors import RecordedError
from torchmedic.probe.schema.record import Record
from torchmedic.sources.run_folder.files import decoded
from torchmedic.sources.run_folder.migration import RENAMED, migrated


def subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *subclasses(child))]


def test_every_new_name_is_in_the_schema_and_no_old_one():
    records = (each for each in subclasses(Record) if ".schema." in each.__module__)
    names = {field.name for each in records for field in dataclasses.fields(each)}
    names |= set(FILE_KINDS.values())
    assert set(RENAMED.values()) <= names
    assert not set(RENAMED) & names


def test_keys_are_renamed_and_texts_and_large_sample_keys_are_kept():
    key, message = uuid.UUID(int=2**127 + 5).int, 'no "scene": in {"guilty": 1}'
    raised = {"type": "KeyError", "message": message, "scene": {"guilty": [7, key]}}
    Path("error.json").write_text(json.dumps({"time": 1.0, "raised": raised}))
    read = decoded(Path("error.json"), RecordedError).raised
    assert (read.message, read.context.bad_samples) == (message, (7, str(key)))


def test_a_current_file_is_left_alone_and_a_torn_old_one_is_damaged():
    current = json.dumps({"message": 'a "scene": b', "context": {}}).encode()
    assert migrated(current) is current
    assert migrated(b'{"scene": {"guil') == b""
