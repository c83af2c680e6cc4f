"""Abuses real jobs: python benchmarks/soak.py [--seed N] [--rounds N] [ABUSE...]

Each job must end as it would have alone, and `explain` must say nothing untrue of the folder that
is left. What it says is printed, to be read. Needs Linux: the full and the read-only disks are
mounted in a namespace of this script's own, and skipped where that is not allowed.
"""

import argparse
import contextlib
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import zlib
from functools import cache, partial
from pathlib import Path

import psutil

TORCHMEDIC = [sys.executable, "-m", "torchmedic"]
EPOCHS, EPOCH_STEPS, SECONDS = 12, 20, 300
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
JOB = f"""
import gc, os, random, signal, sys, threading, time, torch, zlib
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(int(os.environ.get("RANK", 0)))
mode, ranked = sys.argv[1], "RANK" in os.environ
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 3))
if ranked:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
data = TensorDataset(torch.randn({EPOCH_STEPS} * 4, 8), torch.randint(3, ({EPOCH_STEPS} * 4,)))

def train(loader, after_step=bool):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        after_step()

def fork(trains):
    if not (child := os.fork()):
        signal.alarm(60)
        if trains:
            train([data[:4]] * 2)
        os._exit(not gc.isenabled() or sys.getswitchinterval() < 0.004)
    if status := os.waitpid(child, 0)[1]:
        print("a child ended with", status)

def interrupt(*_):
    sent.append(1)
    raise KeyboardInterrupt

if mode == "interrupts":  # as in a notebook, which goes on after each
    sent, caught, chance = [], 0, random.Random(sys.argv[2])
    signal.signal(signal.SIGALRM, interrupt)
    loader = DataLoader(data, 4)
    while len(sent) < 1500:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.005))
            while len(sent) == caught:
                train(loader)
            sent.pop()
            print("an interrupt was lost")
        except KeyboardInterrupt:
            caught += 1
            torch.set_grad_enabled(True)
    sys.exit()

for epoch in range({EPOCHS}):
    if mode == "forks":
        aside = threading.Thread(target=lambda: [fork(False) for _ in range(5)])
        aside.start()
        train(DataLoader(data, 4, True), lambda: fork(True))
        aside.join()
    else:
        workers = int(not ranked and mode != "quota")
        train(DataLoader(data, 4, True, num_workers=workers), lambda: time.sleep(0.02))
    if os.environ.get("RANK", "0") == "0":
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        print(epoch, zlib.crc32(weights), flush=True)
if mode == "crash":
    model(torch.ones(4, 5))
if mode == "save":
    with open("disk/checkpoint", "wb") as file:
        file.write(bytes(64 << 20))
if ranked:
    torch.distributed.destroy_process_group()
"""
FLOOD = """
import os
block = b"".join(b"step %7d loss 0.6931 lr 0.001\\n" % n for n in range(31250))
for n in range(1000):
    os.write(1, b"%9d" % n + block[9:])
"""


def command(mode, ranks=1):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"] * (ranks > 1)
    return [sys.executable, *launcher, "job.py", *mode.split()]


@cache
def alone(mode, ranks=1):
    return subprocess.run(command(mode, ranks), capture_output=True, text=True).stdout


class Run:
    """A watched job in a process group of its own."""

    def __init__(self, mode, ranks=1, out="out", flags=()):
        self.expected = alone(mode if mode.startswith("interrupts") else "healthy", ranks)
        self.out, self.printed, self.shown = out, "", False
        self.process = subprocess.Popen(
            [*TORCHMEDIC, "run", "--out", out, *flags, *command(mode, ranks)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def wait_for(self, epochs, seconds=0.0):
        for _ in range(epochs):
            self.printed += self.process.stdout.readline().decode()
        time.sleep(seconds)
        return f"{seconds:.2f} s after " + (f"epoch {epochs - 1}" if epochs else "its start")

    def trainers(self):
        """The launcher if there is one, and the ranks. Not the relay, nor a loader's workers."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "job.py" in process.cmdline() != process.parent().cmdline():
                    found.append(process)
        return found

    def end(self, statuses, whole=True):
        """Its pipes close only when its last process has gone."""
        output, errors = self.process.communicate(timeout=SECONDS)
        self.printed, self.errors = self.printed + output.decode(), errors.decode()
        self.finished = self.printed == self.expected
        expect(self.process.returncode in statuses, f"status {self.process.returncode}", self)
        expect(self.expected.startswith(self.printed), f"it printed {self.printed!r}", self)
        expect(self.finished or not whole, "it did not finish", self)
        expect(not re.search(r'File ".*torchmedic/(probe|api|super)', self.errors), "a trace", self)

    def explain(self, codes, folder=None, steps=True):
        explain = partial(subprocess.run, capture_output=True, text=True)
        folder = folder or self.out
        told = explain([*TORCHMEDIC, "explain", folder])
        print(textwrap.indent(told.stdout + told.stderr, "    | "), end="")
        if told.returncode == 2:
            return expect(not self.printed, "its folder is unreadable", self)
        report = json.loads(explain([*TORCHMEDIC, "explain", "--format=json", folder]).stdout)
        found = {each["code"] for each in report["findings"] if each["severity"] != "note"}
        expect(found <= set(codes), f"it was accused of {found}", self)
        expect(self.finished or report["outcome"] != "healthy", "it is called healthy", self)
        expect(not any("switched itself off" in gap for gap in report["gaps"]), "a bug", self)
        if steps and (least := self.printed.count("\n") * EPOCH_STEPS):
            expect(least - 2 <= report["steps"] <= least + EPOCH_STEPS + 2, "its steps", self)
        return None


failures = []


def expect(condition, what, run=None):
    if not condition:
        failures.append(what)
        print(f"    WRONG: {what}")
        if run and not run.shown:
            run.shown = True
            print(textwrap.indent(run.errors, "    ! "))


def any_moment(chance):
    """Start-up and the end are short, and have races of their own."""
    starting, training, ending = (
        (0, chance.uniform(0.15, chance.choice([0.6, 4]))),
        (chance.randrange(1, EPOCHS), chance.uniform(0, 0.4)),
        (EPOCHS, chance.uniform(0, 0.8)),
    )
    return chance.choice([starting, training, training, ending])


def kill(victim, chance):
    run, number = Run("healthy"), chance.choice(SIGNALS)
    moment = run.wait_for(*any_moment(chance))
    print(f"  {number.name} to the {victim}, {moment}")
    if victim == "job":
        for trainer in run.trainers():
            with contextlib.suppress(psutil.Error):
                trainer.send_signal(number)
    else:
        (os.killpg if victim == "group" else os.kill)(run.process.pid, number)
    survives = victim == "supervisor" and number == signal.SIGKILL
    # Python turns a Ctrl-C into another error, or drops it, in some imports and while it exits.
    interrupted = [0, 1, 130, -signal.SIGABRT] * (number == signal.SIGINT)
    missed = [0] * (victim == "job" or run.printed == run.expected)
    run.end([-number, *interrupted, *missed], whole=survives and bool(run.printed))
    run.explain(["preempted", "host-out-of-memory", "rank-killed"])


def kill_rank(chance):
    run, number = Run("healthy", ranks=2), chance.choice(SIGNALS)
    moment = run.wait_for(chance.randrange(1, EPOCHS - 1), chance.uniform(0, 0.4))
    victim = chance.choice(run.trainers()[1:])
    print(f"  {number.name} to rank {victim.environ()['RANK']}, {moment}")
    victim.send_signal(number)
    run.end([1], whole=False)
    run.explain(["rank-killed", "preempted", "rank-left-early"])


@contextlib.contextmanager
def mounted(*arguments):
    subprocess.run(["mount", *arguments], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", arguments[-1]], check=True)


def spoil(how, chance):
    """The folder fails in mid-run. The job's own error must still be named."""
    mode = "save" if how == "fills" else chance.choice(["healthy", "crash", "crash"])
    with contextlib.ExitStack() as stack:
        os.makedirs("disk", exist_ok=True)
        if how == "fills":
            stack.enter_context(mounted("-t", "tmpfs", "-o", "size=8m", "none", "disk"))
        run = Run(mode, out="disk/out")
        moment = run.wait_for(chance.randrange(1, EPOCHS // 2), chance.uniform(0, 0.4))
        print(f"  the folder of a job ({mode}) {how}, {moment}")
        if how == "turns read-only":
            stack.enter_context(mounted("-o", "bind,ro", "disk", "disk"))
        while how == "vanishes" and os.path.exists("disk/out"):
            shutil.rmtree("disk/out", ignore_errors=True)
        run.end([int(mode != "healthy")])
        codes = {"healthy": [], "crash": ["shape-mismatch"], "save": ["disk-full"]}[mode]
        expect(all(f"[{code}]" in run.errors for code in codes), "its error was not named", run)
        if how != "vanishes":
            run.explain(codes)
        expect("be written" in " ".join(run.errors.split()), "the user was not told", run)
        if moved := re.search(r"went\s+to\s+([^\s;]+)", run.errors):
            run.explain(codes, moved[1], steps=how != "vanishes")
            shutil.rmtree(moved[1])


def fail_writes(chance):
    """Even those in place fail, as under a quota or on a full copy-on-write disk."""
    run = Run("quota", flags=["--hang-after", "2"])
    print(f"  no write succeeds for 3 s, {run.wait_for(chance.randrange(1, 3))}")
    writers = [psutil.Process(run.process.pid), *run.trainers()]
    for limit, seconds in ((0, 3), (resource.RLIM_INFINITY, 0)):
        for writer in writers:
            writer.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        time.sleep(seconds)
    run.end([0])
    expect("warning[" not in run.errors, "a false alarm", run)
    run.explain([])


def share(chance):
    print("  two jobs write into one folder, and one crashes")
    modes = chance.sample(["healthy", "crash"], 2)
    runs = [Run(mode) for mode in modes]
    for run, mode in zip(runs, modes, strict=True):
        run.end([int(mode == "crash")])
        expect(("[shape-mismatch]" in run.errors) == (mode == "crash"), "the other's report", run)
    for record in Path("out").glob("record-*"):
        mode = json.loads((record / "run.json").read_text())["command"][-1]
        runs[modes.index(mode)].explain(["shape-mismatch"] * (mode == "crash"), record)


def misbehave(mode, chance):
    print(f"  the job makes hundreds of {mode}")
    # Looking all the time keeps the probe's threads busy.
    run = Run(f"{mode} {chance.random()}", flags=["--hang-after", "0.01"] * (mode == "forks"))
    run.end([0])
    run.explain([], steps=False)


def flood(_chance):
    print("  1 GB of output")
    digests = set()
    for name, prefix in (("a pipe", []), ("torchmedic", [*TORCHMEDIC, "run", "--out", "out"])):
        digest = size = memory = folder = 0
        job = psutil.Popen([*prefix, sys.executable, "-c", FLOOD], stdout=subprocess.PIPE)
        while chunk := os.read(job.stdout.fileno(), 1 << 20):
            if not size:
                began = time.monotonic()
            if size >> 26 != (size + len(chunk)) >> 26:
                with contextlib.suppress(psutil.Error, OSError):
                    memory = max(memory, sum(p.memory_info().rss for p in [job, *job.children()]))
                    folder = max(folder, sum(p.stat().st_size for p in Path("out").rglob("*")))
            digest, size, latest = zlib.crc32(chunk, digest), size + len(chunk), time.monotonic()
        digests.add((job.wait(), size, digest))
        print(
            f"    through {name}: {size / 1e6 / (latest - began):.0f} MB/s,"
            f" {memory / 1e6:.0f} MB of memory in all, a folder of {folder / 1e6:.1f} MB"
        )
        expect(memory < 150e6 and folder < 14e6, "it grew with the output")
    expect(len(digests) == 1, "other bytes came out")


ABUSES = {
    **{f"kill-{victim}": partial(kill, victim) for victim in ("job", "supervisor", "group")},
    "kill-rank": kill_rank,
    "vanish": partial(spoil, "vanishes"),
    "read-only": partial(spoil, "turns read-only"),
    "full": partial(spoil, "fills"),
    "quota": fail_writes,
    "share": share,
    "forks": partial(misbehave, "forks"),
    "interrupts": partial(misbehave, "interrupts"),
    "flood": flood,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="that of the first round")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--may-mount", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("abuses", nargs="*", metavar="ABUSE", help=", ".join(ABUSES))
    given = parser.parse_args()
    if unknown := set(given.abuses) - set(ABUSES):
        parser.error(f"no such abuse: {', '.join(unknown)}")
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not given.may_mount and shutil.which("unshare") and not subprocess.call([*unshare, "true"]):
        os.execvp("unshare", [*unshare, sys.executable, __file__, "--may-mount", *sys.argv[1:]])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or jobs may inherit it as ignored
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TORCHMEDIC_STRICT": "1"}
    for seed in range(given.seed, given.seed + given.rounds):
        for name in given.abuses or ABUSES:
            skipped = name in ("read-only", "full") and not given.may_mount
            print(f"--seed {seed} {name}" + ": skipped" * skipped, flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                os.chdir(scratch)
                Path("job.py").write_text(JOB)
                if not skipped:
                    ABUSES[name](random.Random(f"{seed} {name}"))
    print(f"{len(failures)} wrong")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
