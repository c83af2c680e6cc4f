"""Which real silent errors are caught: python benchmarks/silent_errors/run.py [ID...]

The 20 are those of the TrainCheck paper. Each is our own small version, with a mended twin. The run
fails if a twin gets a finding, or if a planted fault has no effect.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from torchmedic.diagnosis.judge import judge
from torchmedic.model.evidence import Evidence
from torchmedic.model.run_folder import PROBE_FOLDER
from torchmedic.model.settings import Settings
from torchmedic.sources.run_folder.fact_files import read_fact_files
from torchmedic.supervisor.environment import with_probe

HERE = Path(__file__).resolve().parent
VARIABLES = {**os.environ, "OMP_NUM_THREADS": "1"}
ALONE = {
    "stackoverflow-60335387": "no_zero_grad",
    "stackoverflow-67180955": "shared_seed",
    "pytorch-forum-84911": "frozen_head",
    "transformers-33844": "attention_dropout",
    "pytorch-51800": "cold_spectral_norm",
    "pytorch-115607": "stale_compiled_step",
    "lightning-thunder-725": "autocast_ignored",
    "mmpretrain-702": "stages_not_frozen",
    "transformers-17877": "initialised_again",
    "transformers-23723": "generates_too_much",
    "transformers-34204": "first_of_each_batch",
    "transformers-29903": "weights_not_saved",
    "transformers-33455": "stops_early",
}
RANKS = {
    "x-jxmnop-ddp-out-of-sync": "wrapper_bypassed",
    "pytorch-104336": "moved_after_wrapping",
    "deepspeed-1801": "clipped_on_one_rank",
    "deepspeed-5794": "uneven_experts",
}
HARDWARE = ("pytorch-84803", "pytorch-96600", "baichuan2-86")
SYMPTOMS = {"other-exception", "stalled", "native-crash", "rank-killed", "collective-timeout"}


class Result(NamedTuple):
    took_effect: bool
    codes: list[str]


def run_alone(jobs, scratch):
    """The fact files of each fork are judged by themselves, as a run folder's would be."""
    probe = scratch / "forks"
    probe.mkdir()
    command = [sys.executable, HERE / "forks.py", *jobs]
    printed = subprocess.check_output(command, env=with_probe(VARIABLES, probe, ()), cwd=scratch)
    ran = [json.loads(line) for line in printed.splitlines()]
    for job, faulty, effect, pid in ran:
        folder = scratch / str(pid) / PROBE_FOLDER
        folder.mkdir(parents=True)
        for path in probe.glob(f"*-{pid}.*"):
            path.rename(folder / path.name)
        findings = judge(Evidence(read_fact_files(folder.parent)), Settings()).findings
        yield (job, faulty), Result(effect, [f.code for f in findings if f.severity != "note"])


def run_ranks(job, faulty, scratch):
    twin = "faulty" if faulty else "mended"
    folder = scratch / f"{job}-{twin}"
    folder.mkdir()
    watch = [sys.executable, "-m", "torchmedic", "run", "--out=out", "--stop", "--hang-after=10"]
    command = [*watch, sys.executable, HERE / "ranks.py", job, twin]
    ended = subprocess.run(command, env=VARIABLES, cwd=folder, capture_output=True, text=True)
    findings = json.loads((folder / "out/report.json").read_text())["findings"]
    codes = [finding["code"] for finding in findings if finding["severity"] != "note"]
    return Result("took effect: False" not in ended.stdout, codes)


def verdict(faulty, mended):
    if not faulty.took_effect or mended.took_effect:
        return "BROKEN", "the twins do not differ as they should"
    if mended.codes:
        return "FALSE ALARM", ", ".join(mended.codes)
    return "caught" if set(faulty.codes) - SYMPTOMS else "missed", ", ".join(faulty.codes)


def main(wanted):
    known = [*ALONE, *RANKS, *HARDWARE]
    if unknown := set(wanted) - set(known):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}. The errors are: {', '.join(known)}")
    wanted, counts = wanted or known, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [ALONE[name] for name in wanted if name in ALONE]
        results = dict(run_alone(jobs, Path(scratch))) if jobs else {}
        for name in wanted:
            if name in ALONE:
                word, detail = verdict(results[ALONE[name], True], results[ALONE[name], False])
            elif name in RANKS:
                twins = (run_ranks(RANKS[name], each, Path(scratch)) for each in (True, False))
                word, detail = verdict(*twins)
            else:
                word, detail = "no CPU version", "hardware or a driver loses data between GPUs"
            counts[word] += 1
            print(f"{name:26}{word:16}{detail}".rstrip(), flush=True)
    print(", ".join(f"{count} {word}" for word, count in counts.items()))
    return bool(counts["BROKEN"] or counts["FALSE ALARM"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
