"""`explain` on CUDA memory snapshots."""

import collections
import gzip
import os
import pickle
import random
from pathlib import Path

import pytest

import torchmedic
from snapshots import MIB, Allocator, forward, pickled, snapshot
from torchmedic.model.errors import TorchmedicError
from torchmedic.sources.snapshot import is_snapshot


def explained(data):
    Path("memory.pickle").write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return torchmedic.explain("memory.pickle")


def in_mib(sizes):
    return {name: size // MIB for name, size in sizes.items() if size}


def leaking(steps=12):
    gpu = Allocator()
    return gpu.train(
        steps, lambda _: (gpu.alloc(50, forward(13, 33)), gpu.alloc(8, forward(14, 33)))
    )


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
def test_a_healthy_run_has_its_peak_by_category_and_line(packed):
    gpu = Allocator().train(8)
    diagnosis = explained(packed(pickled(gpu)))
    memory = diagnosis.memory
    assert (diagnosis.findings, diagnosis.gaps) == ((), ())
    assert in_mib(memory.at_peak) == {
        "parameters": 100,
        "gradients": 100,
        "optimizer": 200,
        "activations": 300,
        "other": 10,
    }
    assert (memory.reserved_bytes, memory.allocated_bytes) == (
        sum(gpu.segments.values()),
        300 * MIB,
    )
    top = next(held for held in memory.largest if held.category == "activations")
    assert (top.site.line, top.name, top.bytes) == (11, "aten::add", 200 * MIB)


def test_a_trace_that_lost_its_start_has_the_same_peak():
    gpu = Allocator().train(8)
    whole = explained(pickled(gpu)).memory.peak_bytes
    for lost in range(20, 50):
        part = {**snapshot(gpu), "device_traces": [gpu.trace[lost:]]}
        assert explained(part).memory.peak_bytes == whole


def test_a_leak_is_traced_to_the_line_that_allocates():
    (finding,) = explained(pickled(leaking())).findings
    assert (finding.code, finding.severity) == ("memory-leak", "warning")
    assert "58.00 MiB a step" in finding.title
    assert [place.line for place in (finding.location, *finding.related)] == [13, 33, 14]


@pytest.mark.parametrize("length", [1, 4, 6])
def test_a_buffer_that_has_filled_up_is_no_leak(length):
    gpu, kept = Allocator(), collections.deque()

    def keep(_step):
        kept.append(gpu.alloc(50, forward(13)))
        if len(kept) > length:
            gpu.free(kept.popleft())

    assert explained(pickled(gpu.train(12, keep))).findings == ()


def test_a_leak_is_the_cause_of_the_out_of_memory_after_it():
    gpu = leaking()
    gpu.refuse(600, forward(11), free_mib=5)
    (finding,) = explained(pickled(gpu)).findings
    assert (finding.code, finding.severity) == ("memory-leak", "error")
    assert [each.code for each in finding.consequences] == ["gpu-out-of-memory"]


def test_a_failed_request_is_judged_by_the_pool_at_that_moment():
    gpu = Allocator()
    layers = [gpu.alloc(500, forward(11)) for _ in range(20)]
    gpu.refuse(400, forward(12), free_mib=30)
    gpu.free(*layers)  # the exception unwinds before the snapshot is taken
    diagnosis = explained(pickled(gpu))
    (finding,) = diagnosis.findings
    assert (finding.code, diagnosis.outcome) == ("gpu-out-of-memory", "failed")
    assert "400.00 MiB more did not fit on cuda:0: tensors already hold 9.77 GiB" in finding.title
    assert "forward pass" in finding.explanation
    assert (finding.location.line, finding.related[0].line) == (12, 11)


def test_a_request_larger_than_the_card_is_a_matter_of_shape():
    gpu = Allocator().train(1)
    gpu.refuse(900_000, forward(12), free_mib=20_000)
    assert "one tensor of 878.91 GiB" in explained(pickled(gpu)).findings[0].title


def fragmented():
    gpu = Allocator()
    gpu.free(*[gpu.alloc(400) for _ in range(10)])
    halves = [gpu.alloc(200, forward(11)) for _ in range(20)]
    gpu.free(*halves[::2])
    return gpu


def test_a_fragmented_pool_is_distinguished_from_a_full_one():
    gpu = fragmented()
    gpu.refuse(300, forward(12), free_mib=30)
    (finding,) = explained(pickled(gpu)).findings
    assert finding.code == "gpu-memory-fragmented"
    assert "1.95 GiB is reserved and unused" in finding.title
    assert "the largest is 200.00 MiB" in finding.explanation


def test_an_out_of_memory_that_the_job_survived_is_a_note():
    gpu = Allocator()
    gpu.train(6, lambda step: step == 2 and gpu.refuse(500, forward(12), free_mib=100))
    assert [finding.severity for finding in explained(pickled(gpu)).findings] == ["note"]


def test_a_pool_that_outgrows_its_tensors_is_a_warning():
    gpu = Allocator()
    gpu.train(10, lambda step: gpu.free(gpu.alloc(500 + 10 * step, forward(15))))
    (finding,) = explained(pickled(gpu)).findings
    assert (finding.code, finding.severity) == ("gpu-memory-fragmented", "warning")
    assert finding.location.line == 15


def test_each_device_is_read_and_the_fullest_is_shown():
    second = Allocator(device=1).train(2)
    second.alloc(5000, forward(20))
    memory = explained(pickled(Allocator().train(2), second)).memory
    assert (memory.device, len(memory.ranks)) == ("cuda:1", 2)


def test_the_oldest_format_is_a_list_of_segments_with_histories():
    segments = fragmented().described()
    for block in (block for segment in segments for block in segment["blocks"]):
        block["history"] = [{"addr": block.pop("address"), "frames": block.pop("frames")}]
    diagnosis = explained(segments)
    assert diagnosis.memory.peak_bytes == diagnosis.memory.allocated_bytes == 2000 * MIB
    assert diagnosis.memory.largest[0].site.line == 11
    assert [finding.severity for finding in diagnosis.findings] == ["note"]
    assert "no history" in diagnosis.gaps[0]


def test_a_trace_without_times_still_shows_a_leak():
    gpu = leaking()
    for entry in gpu.trace:
        del entry["time_us"]
    assert explained(pickled(gpu)).findings[0].code == "memory-leak"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_snapshot_that_would_run_code_is_refused(protocol):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with pytest.raises(TorchmedicError, match="would run code"):
        explained(pickle.dumps({"segments": [Call()]}, protocol))
    assert not Path("ran").exists()


def test_a_small_file_that_expands_hugely_is_refused():
    segment = Allocator().train(1).described()[0]
    segment["blocks"] *= 20_000
    with pytest.raises(TorchmedicError, match="crashed, or took over"):
        explained({"segments": [segment] * 20_000})


def test_a_flight_recorder_dump_is_no_snapshot():
    entry = {"frames": [{"name": "segments", "filename": "total_size.py"}], "pg_id": 0}
    assert not is_snapshot(pickle.dumps({"version": "2.9", "entries": [entry], "pg_config": {}}))
    assert not is_snapshot(pickle.dumps({"entries": [entry]}, 2))


def test_damage_gives_a_report_or_a_clear_error():
    gpu, chance = leaking(6), random.Random(0)
    gpu.refuse(600, forward(11), free_mib=5)
    whole = pickled(gpu)
    with pytest.raises(TorchmedicError, match="cut short"):
        explained(whole[: len(whole) // 2])
    outcomes = set()
    for _ in range(40):
        data = bytearray(whole)
        data[chance.randrange(100, len(data))] = chance.randrange(256)
        try:
            outcomes.add(explained(bytes(data)).memory.peak_bytes > 0)
        except TorchmedicError as error:
            outcomes.add("memory.pickle" in str(error) and "refused")
    assert outcomes == {True, "refused"}
