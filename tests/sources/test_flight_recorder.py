"""Flight Recorder dumps: real ones from gloo, and simulated ones in NCCL's form."""

import gzip
import json
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jobs
from torchmedic import TorchmedicError, api
from torchmedic.probe.schema.positions import as_rank_ranges, ranks_in
from torchmedic.reports.terminal import render
from torchmedic.sources import isolation
from torchmedic.sources.plain_pickle import load_plain

SCREEN_LINES = 30
REAL = """
    import os, time, torch, torch.distributed as dist
    from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

    dist.init_process_group("gloo")
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
        rank and dist.all_reduce(torch.ones(2), group=pair)
    time.sleep(0.5)  # gloo retires a call just after it has returned
    if rank < 2:  # rank 0 waits for the others, and rank 1 for rank 2
        dist.all_reduce(torch.ones(2), group=pair if rank else None, async_op=True)
    for folder, dump in (("pickled", _dump_fr_trace), ("json", _dump_fr_trace_json)):
        with open(f"{folder}/trace_{rank}", "wb") as file:
            file.write(dump())
    open(f"done/{rank}", "w").close()
    while len(os.listdir("done")) < 3:
        time.sleep(0.1)
    os._exit(0)
"""


def entry(sequence, done=True, group="0", operation="all_reduce", size=8, dtype="Float", line=10):
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else "EXPERTS"),
        "collective_seq_id": sequence,
        "profiling_name": f"nccl:{operation}",
        "input_sizes": [[size]],
        "input_dtypes": [dtype],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "is_p2p": False,
        "frames": [{"name": "main", "filename": "/job/train.py", "line": line}],
    }


def dump(rank, entries, groups, counters=None):
    config = {name: {"ranks": str(list(ranks))} for name, ranks in groups.items() if rank in ranks}
    status = {key: {"last_enqueued_collective": at} for key, at in (counters or {}).items()}
    Path("dumps").mkdir(exist_ok=True)
    content = {"version": "2.9", "pg_config": config, "pg_status": status, "entries": entries}
    Path(f"dumps/nccl_trace_rank_{rank}").write_bytes(pickle.dumps(content, 2))


def finding(path="dumps"):
    [only] = api.explain(path).findings
    return only


@pytest.mark.warm
def test_real_gloo_dumps_with_a_subgroup():
    for folder in ("pickled", "json", "done"):
        os.mkdir(folder)
    assert jobs.plain(*jobs.torchrun(3), jobs.script(REAL)).status == 0
    packed = Path("json/trace_2.json.gz")
    packed.write_bytes(gzip.compress(Path("json/trace_2").read_bytes()))
    os.remove("json/trace_2")
    assert [(finding(form).code, finding(form).rank) for form in ("pickled", "json")] == [
        ("stalled", 2)
    ] * 2
    assert "async_op" in finding("pickled").location.code


@pytest.mark.parametrize("form", ["whole", "only unfinished calls", "missing"])
def test_the_rank_behind_a_chain_of_groups_is_named(form):
    groups = {"0": range(8), "1": range(4), "2": range(4, 8)}
    for rank in range(8):
        own = "1" if rank < 4 else "2"
        past = [entry(7), entry(30, group=own)] if form == "whole" else []
        waits = [entry(8, False)] if rank < 4 else [entry(31, False, own)] * (rank != 6)
        if rank != 6 or form != "missing":
            dump(rank, past + waits, groups, {"0": 7 + (rank < 4), own: 30 + (rank in (4, 5, 7))})
    found = finding()
    assert (found.code, found.severity, found.rank) == ("stalled", "warning", 6)
    assert "collective 31 of group 2 (EXPERTS, ranks 4-7)" in found.explanation
    assert api.explain("dumps").outcome == "hung"


def test_a_missing_dump_does_not_outweigh_an_absent_rank():
    for rank in (0, 1, 3):
        dump(rank, [entry(1), *[entry(2, False)] * (rank != 1)], {"0": range(4)})
    assert finding().rank == 1 and "Nothing is known of rank 2" in finding().explanation


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"size": 9}, "float32 [9]"),
        ({"dtype": "Half"}, "float16 [8]"),
        ({"operation": "broadcast", "line": 20}, "`broadcast`"),
    ],
)
def test_the_outvoted_rank_is_named(odd, words):
    for rank in range(4):
        dump(rank, [entry(1), entry(2, False, **(odd if rank == 0 else {}))], {"0": range(4)})
    found = finding()
    assert (found.code, found.severity, found.rank) == ("collective-mismatch", "error", 0)
    assert words in found.title


def test_uneven_all_to_all_is_no_mismatch():
    for rank in range(3):
        dump(rank, [entry(1, False, operation="all_to_all", size=rank + 1)], {"0": range(3)})
    assert (finding().code, finding().ranks) == ("stalled", ())


def test_a_circle_of_groups_is_a_deadlock():
    groups = {"0": range(3), "1": (0, 1), "2": (1, 2), "3": (0, 2)}
    for rank in range(3):
        dump(rank, [entry(1), entry(1, False, str(rank + 1))], groups)
    assert (finding().code, finding().confidence) == ("collective-mismatch", "likely")


def test_finished_dumps_show_no_fault():
    for rank in range(2):
        dump(rank, [entry(1), entry(2)], {"0": range(2)})
    assert api.explain("dumps").findings == ()


def batched_exchange(rank, done):
    """As NCCL records `batch_isend_irecv`: only the closing entry is ever updated."""
    calls = (f"send {rank}->{1 - rank}", f"recv {rank}<-{1 - rank}", "coalesced")
    return [
        {**entry(1, done and call == "coalesced", operation=call), "is_p2p": True} for call in calls
    ]


def test_members_of_a_coalesced_group_finish_with_it():
    def write(ending):
        for rank in range(2):
            past = [each for _ in range(40) for each in batched_exchange(rank, done=True)]
            dump(rank, [entry(1), *past, *ending(rank)], {"0": range(2)})

    write(lambda rank: [])
    assert api.explain("dumps").findings == ()
    write(lambda rank: [entry(2, False, operation=("broadcast", "all_reduce")[rank])])
    assert finding().code == "collective-mismatch"
    write(lambda rank: [] if rank else batched_exchange(rank, done=False))
    assert (finding().code, finding().rank) == ("stalled", 1)


@pytest.mark.parametrize("began_on_gpu", [True, False])
def test_each_backend_of_a_group_has_its_own_counter(began_on_gpu):
    on_cpu = [{**entry(50), "profiling_name": "gloo:broadcast"}]
    for rank in range(3):
        on_gpu = [entry(1)] * began_on_gpu + [entry(1 + began_on_gpu, False)] * (rank != 1)
        dump(rank, on_cpu + on_gpu, {"0": range(3)})
    assert (finding().code, finding().rank) == ("stalled", 1)


def test_many_ranks_fit_one_screen():
    for rank in range(600):
        waits = [entry(2, False, line=rank)] * (rank != 417)
        dump(rank, [entry(1), *waits], {"0": range(600)})
    diagnosis = api.explain("dumps")
    assert diagnosis.findings[0].rank == 417
    assert len(render(diagnosis).splitlines()) <= SCREEN_LINES


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "content",
    [
        *(pickle.dumps({"pg_config": {}, "entries": MakesAFolder()}, form) for form in (2, 5)),
        b"\x80\x02X\x09\0\0\0pg_configr\xff\xff\xff\x7f.",  # a memo of two billion entries
        pickle.dumps({"pg_config": {}, "entries": [entry(1)]}, 2)[:-20],
        json.dumps({"pg_config": {}, "entries": [{**entry(1), "frames": [3]}]}).encode(),
    ],
)
def test_a_bad_dump_is_refused_and_runs_nothing(content):
    Path("trace_0").write_bytes(content)
    with pytest.raises(TorchmedicError, match="not a readable Flight Recorder dump"):
        api.explain("trace_0")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "key",
    [b")" + b"\x85" * 1_000_000, b")q\x50" + b"h\x50\x86q\x50" * 40],
    ids=["hashing it overflows the stack", "hashing it takes for ever"],
)
def test_a_pickle_past_the_limits_is_refused_and_the_next_one_is_read(key, monkeypatch):
    started, start = [], isolation._start
    monkeypatch.setattr(isolation, "_start", lambda: started.append(start()) or started[-1])
    for rank in range(1, 20):
        dump(rank, [entry(1), *[entry(2, False)] * (rank != 7)], {"0": range(20)})
    head = pickle.dumps({"pg_config": {}}, 2)[:-1]
    Path("dumps/nccl_trace_rank_0").write_bytes(head + key + b"K\1s.")
    diagnosis = api.explain("dumps")
    assert diagnosis.findings[0].rank == 7
    assert "rank_0: not a readable Flight Recorder dump: loading it" in diagnosis.gaps[0]
    assert [child.returncode is not None for child in started] == [True, True]


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=400),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@settings(max_examples=40)
@given(plain_data, st.sampled_from([2, 4, 5]))
def test_plain_data_survives_pickling(data, protocol):
    whole = [data, "long " * 100]
    assert load_plain(pickle.dumps(whole, protocol)) == whole


@given(st.sets(st.integers(0, 60)))
def test_members_survive_being_written_as_runs(ranks):
    assert ranks_in(as_rank_ranges(ranks)) == ranks
