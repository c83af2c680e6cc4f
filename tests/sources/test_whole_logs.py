"""What a whole log says: errors anywhere in it, several runs, several nodes, and quoted data."""

import csv
import io
import json
from pathlib import Path

import pytest

import known_cases
from texts import CRASH, output_of, prefixed
from torchmedic import api
from torchmedic.model.series import Series
from torchmedic.probe.schema.errors import Raised
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.text import read_text

BANNER = "2025-03-01 10:00:00 Starting job 4411 on 1 GPU\n"
OTHER_CRASH = CRASH.replace("line 22", "line 25").replace(
    "ZeroDivisionError: division by zero", "KeyError: 'boxes'"
)
FAILED = "E0412 09:10:20 700 api.py:874] failed (exitcode: 1) local_rank: 1 (pid: 801) of binary\n"


def steps(first, stop, form="step {} loss 0.5"):
    return "".join(form.format(step) + "\n" for step in range(first, stop))


def shards(count):
    return steps(0, count, "reading shard {}")


def alarms(text, name="job.log"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [finding for finding in api.explain(name).findings if finding.severity != "note"]


def facts(text, source="job.log"):
    return read_text([text.encode()], source, ReadOptions())


def test_what_is_found_in_a_paste_is_found_deep_in_a_log():
    """Each case whole, and each of their errors as a bare message, as `print(error)` leaves it."""
    cases = [case.values[0] for case in known_cases.load("log")]
    texts = [case["text"] for case in cases if case["code"] != "healthy" and "text" in case]
    texts = [text for text in texts if "traceEvents" not in text]
    errors = (raised for text in texts for raised in facts(text).of(Raised))
    messages = dict.fromkeys(raised.message for raised in errors if len(raised.message) > 9)
    found, lost = 0, []
    for text in [*texts, *messages]:
        if pasted := {finding.code for finding in alarms(text)}:
            deep = alarms(f"{shards(150)}{text}\n{shards(30)}")
            lost += [text] * bool(pasted - {finding.code for finding in deep})
            found += 1
    assert lost == []
    assert found > len(texts) + 100


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: no such split",
        "2025-03-01 10:00:00,123 - train - ERROR - ValueError: no such split",
        "[ERROR] the config has no model section",
        "ERROR:root:the config has no model section",
        "CRITICAL: the lock is held",
        "FATAL:   could not open image /sif/torch.sif",
        "fatal: not a git repository",
        "Error: the config has no model section",
        "F0412 09:10:20.101000 700 check.cc:9] Check failed: size > 0",
        "Training stopped on KeyError: 'boxes'",
        "run.sh: line 4: fit-birds: command not found",
        "sh: 1: fit-birds: not found",
        "/var/spool/job7/slurm_script: line 9: ./fit.sh: Permission denied",
        "sbatch: error: Batch job submission failed: Invalid account",
        "srun: error: Unable to create step for job 7: Requested node is not available",
        "fit.py FAILED",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "mpirun detected that one or more processes exited with non-zero status, thus causing",
        "python: error while loading shared libraries: libpython3.so: cannot open shared object",
        "Fatal Python error: init_fs_encoding: failed to get the Python codec",
        "error: 2 files are missing",
        "ERROR: retry limit reached, giving up",
        "Job failed with exit status 3",
        "raise CalledProcessError(code, args, subprocess.CalledProcessError: 'x' returned 1.",
        "The Kernel crashed while executing code in the current cell or a previous cell.",
        "fit.service: Main process exited, code=killed, status=9/KILL",
        "wandb: Waiting for W&B process to finish... (failed 1).",
        "Killed",
        "Prediction:  30%|###   | 3/10 [00:01<00:03, 2.0it/s]Killed",
        "Segmentation fault",
        "run.sh: line 4: 771 Segmentation fault      (core dumped) python fit.py",
    ],
)
def test_an_error_line_counts_unless_steps_follow_it(line):
    assert alarms(f"{steps(0, 50)}{line}\n")
    assert alarms(f"{shards(3000)}{line}\n{shards(3000)}")
    assert not alarms(f"{BANNER}{line}\n{steps(0, 50)}")


def test_an_error_line_is_only_a_warning_if_the_log_goes_on_to_other_things():
    others = "".join(f"{word} is ready\n" for word in "abcdefghijkl")
    (finding,) = alarms(f"ERROR: no licence\n{others}")
    assert (finding.severity, finding.confidence) == ("warning", "possible")


def test_words_that_are_no_error():
    lines = [
        "word error rate: 4.2",
        "WORD ERROR RATE: 4.2",
        "Test Error: ",
        "error: 0.031",
        "Error in meters: 0.3",
        "== ERROR ANALYSIS ==",
        "Caught ValueError: bad row; using the default",
        "mean error: nan",
        "MeanSquaredError: 0.31",
        "class_error: 12.5",
        "0 errors, 0 failed",
        "log_level: ERROR",
        "NCCL_DEBUG=ERROR",
        "Setting the verbosity to ERROR for all ranks",
        "WARNING: ConnectionError: reset by peer, retrying in 2 s",
        "ERROR: could not read a.png, skipping it",
        "E0000 00:00:17 cuda_dnn.cc:8310] Unable to register cuDNN factory: already registered",
        "ERROR: pip's dependency resolver does not currently take into account all the packages",
        "Job 7 finished with exit code 0",
        "Prediction: RuntimeError: CUDA out of memory",
        "{'prompt': 'why?', 'completion': 'FATAL: the disk is full'}",
        "Generated text:\nThe king said\nError: nobody is here\n",
    ]
    assert alarms(steps(0, 5) + "\n".join(lines)) == []


def report(rank, pid, status=1):
    return FAILED.replace("801", str(pid)).replace("exitcode: 1", f"exitcode: {status}") + (
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
        f"Root Cause (first observed failure):\n  rank      : {rank} (local_rank: 1)\n"
        f"  exitcode  : {status} (pid: {pid})\n{'=' * 60}\n"
    )


RUNS = {
    "two errors on one line": CRASH + CRASH.replace("ZeroDivisionError", "OverflowError"),
    "one node's table twice": "".join(
        prefixed(CRASH, "[rank1]: ") + report(1, pid) for pid in (801, 905)
    ),
    "steps from 0": steps(0, 9) + CRASH + steps(0, 9),
    "resumed from a checkpoint": steps(0, 90) + CRASH + steps(50, 99),
    "the first line again": BANNER + CRASH + BANNER.replace("4411", "4500") + steps(0, 3),
    "killed": steps(0, 9) + "Killed\n" + steps(0, 9),
    "torchrun's restart": steps(0, 9) + prefixed(CRASH, "[rank1]: ") + FAILED + steps(9, 19),
    "a requeue": steps(0, 90)
    + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-01 DUE TO PREEMPTION ***\n"
    + steps(90, 95)
    + steps(80, 99),
    "no end at all": BANNER + steps(0, 9) + steps(9, 19, "step {} loss nan") + BANNER + steps(0, 9),
    "a finished one": steps(0, 9, "step {} loss nan") + "Training complete\n" + steps(0, 9),
    "a crash, then steps and a kill": CRASH + steps(0, 9) + "Killed\n",
    "a curve, then a crash": BANNER + steps(0, 9, "step {} loss nan") + BANNER + CRASH,
    "dates": f"Began Mon Jan  6 10:00\n{CRASH}Began Tue Feb 11 09:00\n{steps(0, 3)}",
    "a crash at start-up": CRASH + steps(0, 9) + "Training complete\n",
    "only tracebacks": CRASH + OTHER_CRASH,
    "one rank twice": prefixed(CRASH + OTHER_CRASH, "[rank1]: "),
    "torchrun twice": (prefixed(CRASH, "[rank1]: ") + FAILED) * 2,
}
ONE_RUN = {
    "the logs of two nodes": "".join(
        BANNER + steps(0, 9) + prefixed(CRASH, f"[rank{rank}]: ") + report(rank, 800 + rank)
        for rank in (1, 9)
    ),
    "a table for each node": "".join(
        prefixed(CRASH, f"[rank{rank}]: ") + report(rank, 800 + rank) for rank in (1, 9)
    ),
    "a second epoch": BANNER + steps(0, 9, "step {} loss nan") + steps(0, 9),
    "buffered steps": BANNER + steps(0, 9) + CRASH + steps(9, 19),
    "standard output after standard error": CRASH + BANNER + steps(0, 9),
    "an evaluation": steps(0, 9) + CRASH + steps(0, 9, "eval step {} val_loss 0.5"),
    "a rank that prints late": BANNER
    + steps(0, 9)
    + prefixed(CRASH, "[rank1]: ")
    + BANNER
    + steps(0, 9),
    "ranks without prefixes": BANNER + CRASH + BANNER + OTHER_CRASH + FAILED,
    "Slurm's tasks": "".join(
        f"{BANNER}{steps(0, 9)}{CRASH}srun: error: n1: task {task}: Exited with exit code 1\n"
        for task in range(2)
    ),
    "a line in every epoch": "".join(
        f"Loading the data\nEpoch {epoch}\n{steps(0, 9)}" for epoch in range(3)
    )
    + CRASH,
    "a peer's error": CRASH + OTHER_CRASH.replace("KeyError: 'boxes'", "OSError: closed by peer"),
}


@pytest.mark.parametrize("name", [*RUNS, *ONE_RUN])
def test_runs_are_told_apart_only_where_the_log_shows_them(name):
    attempts = [fact.origin.attempt for fact in facts({**RUNS, **ONE_RUN}[name]).facts]
    assert attempts == sorted(attempts)
    assert set(attempts) == ({0, 1} if name in RUNS else {0})


def test_nothing_is_merged_across_runs():
    run = BANNER + steps(0, 9) + steps(9, 19, "step {} loss nan") + CRASH
    evidence = facts(run * 3)
    errors = [(raised.origin.attempt, raised.origin.count) for raised in evidence.of(Raised)]
    assert errors == [(0, 1), (1, 1), (2, 1)]
    assert [(curve.count, curve.recovered) for curve in evidence.of(Series)] == [(10, False)] * 3
    assert [raised.origin.line for raised in evidence.of(Raised)] == [29, 58, 87]


def test_real_runs_appended_and_the_last_one_comes_first():
    script = """
        print("loading the birds")
        for step in range(9):
            print(f"step {step} loss {1 / (step + 1):.2f}")
            FAULT
    """
    log = "".join(output_of(script.replace("FAULT", f)) for f in ("1 / (5 - step)", "[0][step]"))
    assert [(finding.title[:5], finding.source[-10:]) for finding in alarms(log)] == [
        ("Index", "run 2 of 2"),
        ("ZeroD", "run 1 of 2"),
    ]


def test_an_error_caught_outside_any_function_is_survived_if_the_steps_go_on():
    logged = "INFO step {} loss 0.5"
    assert not alarms(steps(0, 9, logged) + CRASH + steps(9, 19, logged))
    assert alarms(steps(0, 9, logged) + CRASH + steps(9, 19, logged) + CRASH)


def test_an_attempts_folder_gives_its_number():
    evidence = facts(steps(0, 9), "logs/none_x/attempt_2/0/stdout.log")
    assert {fact.origin.attempt for fact in evidence.facts} == {2}


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        (prefixed(CRASH, "[default1]:"), ()),
        (prefixed(CRASH, "node2: [default1]:"), ()),
        ("$ torchrun --nnodes=1 fit.py\n" + prefixed(CRASH, "[default1]:"), (1,)),
        ("$ torchrun --nnodes=1:4 fit.py\n" + prefixed(CRASH, "[default1]:"), ()),
        (prefixed(CRASH, "[default1]:") + "  rank      : 8 (local_rank: 0)\n", (9,)),
        (prefixed(CRASH, "node2: [default1]:") + "node1:   rank : 1 (local_rank: 1)\n", ()),
        (prefixed(CRASH, "1: [default1]:") + "1:   rank : 9 (local_rank: 1)\n", (9,)),
        (prefixed(CRASH, "1: "), (1,)),
        (prefixed(f"-- Process 1 terminated with the following error:\n{CRASH}", "node2: "), ()),
        (prefixed(CRASH, "1: ") + "1: W01 torch/distributed/run.py:792] bye\n", ()),
    ],
)
def test_a_local_rank_is_global_only_where_the_log_shows_how(text, ranks):
    (raised,) = facts(text).of(Raised)
    assert raised.origin.ranks == ranks


def test_a_local_rank_is_still_reported():
    (gap,) = facts(CRASH, "logs/none_x/attempt_0/3/stderr.log").gaps
    assert "local rank 3 failed" in gap


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


DATA = {
    "a.jsonl": json.dumps({"text": f"why?\n{CRASH}"}) + "\n",
    "b.jsonl": json.dumps({"message": CRASH, "label": 1, "timestamp": 7}) + "\n",
    "c.jsonl": json.dumps({"messages": [{"role": "user", "content": "x " * 20_000 + CRASH}]}),
    "d.jsonl": json.dumps({"id": 1, "issue": "RuntimeError: CUDA out of memory"}) + "\n",
    "e.json": json.dumps([{"task_id": 1, "passed": False, "traceback": CRASH}], indent=2),
    "f.json": json.dumps({"accuracy": 0.9, "worst": CRASH.splitlines()}, indent=2),
    "g.json": json.dumps([{"text": CRASH}] * 9000),
    "h.csv": table(("id", "body"), (1, CRASH), (2, "Killed")),
    "i": table(("prompt", "prediction"), ("why?", CRASH)),
    "predictions.txt": CRASH,
    "j.log": steps(0, 5) + f"Generated text: {CRASH}Generated text: a bird\n",
    "k.log": steps(0, 5) + f"Prompt: why?\n{CRASH}Answer: a zero\n",
    "l.log": steps(0, 5) + json.dumps({"text": CRASH, "label": 1}) + "\n",
}
LOGS = {
    "structlog": json.dumps({"event": "failed", "exception": CRASH, "level": "error"}) + "\n",
    "with a result": json.dumps({"msg": CRASH, "result": 1, "level": "ERROR"}) + "\n",
    "metrics, then a crash": json.dumps({"step": 1, "loss": 0.5}) + "\n" + CRASH,
    "settings, then a crash": json.dumps({"prompt": "why?"}, indent=2) + "\n" + CRASH,
    "torchrun's error.json": json.dumps(
        {"message": {"message": "x", "extraInfo": {"py_callstack": CRASH, "timestamp": "1"}}}
    ),
    "a crash while generating": steps(0, 5) + f"Generated text:\n{CRASH}",
}


@pytest.mark.parametrize("name", DATA)
def test_an_error_quoted_in_data_is_no_error(name):
    assert alarms(DATA[name], f"job/{name}") == []
    assert api.explain("job").findings == ()


@pytest.mark.parametrize("name", LOGS)
def test_a_log_that_looks_like_data_is_read(name):
    assert [finding.title for finding in alarms(LOGS[name])] == [
        "ZeroDivisionError: division by zero"
    ]


def test_the_numbers_in_data_and_the_level_of_a_record_are_read():
    losses = [0.5] * 5 + [float("nan")] * 9
    rows = [{"step": step, "loss": loss, "text": CRASH} for step, loss in enumerate(losses)]
    assert [each.code for each in alarms("\n".join(map(json.dumps, rows)))] == ["non-finite"]
    (finding,) = alarms(json.dumps({"level": "error", "msg": "the lock is held"}))
    assert "the lock is held" in finding.title


@pytest.mark.parametrize(
    "error", [CRASH, "ERROR: could not save the checkpoint\n", "KeyError: 'boxes'\n"]
)
def test_an_error_among_the_steps_is_a_note(error):
    logged = "INFO step {} loss 0.5"
    assert not alarms(steps(0, 3000, logged) + error + steps(3000, 6000, logged))
    (note,) = api.explain("job.log").findings
    assert note.title.endswith(error.splitlines()[-1])


def test_skipped_batches_are_counted():
    alarms(steps(0, 200, "Error in batch {}: the shapes differ, skipping") + "Training complete\n")
    (note,) = api.explain("job.log").findings
    assert "200 such errors" in note.explanation


def test_a_scripts_closing_words_do_not_undo_the_error_that_ended_its_loop():
    script = """
        import traceback
        def train():
            for step in range(20):
                print(f"step {step} loss 0.5", flush=True)
                1 / (9 - step)
        def main():
            try:
                train()
            except Exception as error:
                HANDLER
            print("Training complete")
        main()
    """
    leads = ("An error occurred", "ZeroDivisionError")
    for handler in ("traceback.print_exc()", *(f"print('{lead}:', error)" for lead in leads)):
        (finding,) = alarms(output_of(script.replace("HANDLER", handler)))
        assert "division by zero" in finding.title


@pytest.mark.parametrize(
    "end",
    [
        "fit.py: error: unrecognized arguments: --rate\n",
        OTHER_CRASH.replace("<module>", "main")
        + "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
    ],
)
def test_a_run_that_argparse_or_hydra_ended_is_one_of_its_own(end):
    sources = [finding.source[-10:] for finding in alarms(BANNER + end + BANNER + CRASH)]
    assert sources == ["run 2 of 2", "run 1 of 2"]


@pytest.mark.parametrize(("settings", "ranks"), [("nnodes=1", (1,)), ("node_rank=1", ())])
def test_a_spawned_process_has_a_local_rank_where_there_are_several_nodes(settings, ranks):
    text = f"Namespace({settings})\n-- Process 1 terminated with the following error:\n{CRASH}"
    (raised,) = facts(text).of(Raised)
    assert raised.origin.ranks == ranks


@pytest.mark.parametrize("name", ["slurm-4411_{}.out", "fold_{}.log", "lora_r{}.log"])
def test_the_jobs_of_a_sweep_stay_apart_whichever_ranks_failed(name):
    for rank in range(2):
        alarms(prefixed(CRASH, f"[rank{rank}]: "), "logs/" + name.format(rank))
    assert len(api.explain("logs").sources) == 2


def test_what_wandbs_service_logs_is_not_the_jobs():
    alarms('{"level":"ERROR","msg":"monitor: no sample"}\n', "job/wandb/debug-internal.log")
    alarms(steps(0, 9) + "wandb: ERROR Error while calling W&B API: timed out\n", "job/a.log")
    assert api.explain("job").findings == ()


def test_a_kill_that_the_launcher_saw_first_is_no_consequence_of_an_error():
    found = alarms(CRASH + report(1, 801, -9))
    assert [each.code for each in found] == ["other-exception", "rank-killed"]
