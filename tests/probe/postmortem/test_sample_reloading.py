"""Examining a failure changes nothing, and comes after the traceback."""

import json
import textwrap
from pathlib import Path

import pytest

import jobs
from torchmedic.probe.postmortem import seccomp

pytestmark = pytest.mark.warm
needs_seccomp = pytest.mark.skipif(not seccomp.is_supported(), reason="no sample is loaded again")

PRELUDE = """\
import logging, os, sys, torch, torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

def run(data, **options):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in DataLoader(data, 4, **options):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

"""


def watch(source):
    return jobs.watched("python", jobs.script(PRELUDE + textwrap.dedent(source)))


@needs_seccomp
def test_the_child_can_read_and_change_nothing():
    result = watch("""
        import fcntl, json, mmap, signal, socket, sqlite3, subprocess, threading, numpy
        from _torchmedic_probe.postmortem.guarded_child import in_child

        open("file", "w").write("abc")
        os.mkfifo("fifo")
        sqlite3.connect("db").executescript("create table t(x); insert into t values (7)")
        file, log = open("file", "r+b", buffering=0), open("log", "ab", buffering=0)
        mapped, large = mmap.mmap(file.fileno(), 3), mmap.mmap(-1, 100 << 20)
        shared = torch.zeros(1).share_memory_()
        ours, theirs = socket.socketpair()
        reader, writer = os.pipe()
        os.write(writer, b"kept")
        signalled = []
        signal.signal(signal.SIGUSR1, lambda *_: signalled.append(1))

        def in_thread():
            thread = threading.Thread(target=print)
            return thread.start() or thread.join()

        calls = '''
            file.read(2).decode()
            numpy.fromfile("file", "uint8").tolist()
            sqlite3.connect("file:db?mode=ro", uri=True).execute("select x from t").fetchone()
            shared.add_(1).item()
            mapped.write(b"x")
            fcntl.flock(file, fcntl.LOCK_EX)
            in_thread()
            __import__("this").c
            large.write(b"x")
            file.write(b"x")
            log.write(b"x")
            open("new", "w")
            os.unlink("file")
            os.rename("file", "new")
            os.truncate("file", 0)
            os.chmod("file", 0)
            os.mkdir("new")
            ours.send(b"x")
            socket.socket()
            os.read(reader, 1)
            os.write(writer, b"x")
            open("fifo")
            os.kill(os.getppid(), signal.SIGUSR1)
            subprocess.run(["touch", "new"])
        '''.strip().splitlines()
        outcomes = [in_child(lambda: iter([eval(call.strip())]), 60) for call in calls]
        theirs.setblocking(False)
        ours.send(b"!")
        fcntl.flock(open("file"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        print(json.dumps([
            [each.answers or each.ending for each in outcomes],
            [file.read().decode(), shared.item(), large[0], os.path.getsize("log"), signalled],
            [theirs.recv(9).decode(), os.read(reader, 9).decode(), os.path.exists("new")],
        ]))
    """)
    outcomes, *state = json.loads(result.stdout or pytest.fail(result.stderr))
    assert outcomes[:8] == [["ab"], [[97, 98, 99]], [[7]], [1], [1], [None], [None], [97]]
    assert outcomes[8:] == ["blocked"] * 16
    assert state == [["abc", 0, 0, 0, []], ["!", "kept", False]]


def test_a_blocked_reload_is_not_the_fault_of_the_samples():
    result = watch("""
        class Cached(Dataset):
            def __len__(self): return 64
            def __getitem__(self, i):
                open(f"cache-{i}", "w").close()
                if i == 9: raise OSError("unreadable")
                return torch.ones(4), 0
        run(Cached())
    """)
    assert result.finding["title"].startswith("sample 9 of Cached failed to load")
    assert "again" not in result.finding["explanation"]
    assert sorted(Path().glob("cache-*")) == [Path(f"cache-{i}") for i in range(10)]


def test_a_job_that_goes_on_has_none_of_its_code_run():
    source = """
        os.register_at_fork(before=lambda: print("forked"))
        class Counting(Dataset):
            calls = 0
            def __len__(self):
                self.calls += 1
                return 16
            def __getitem__(self, i): return torch.ones(4), 3 * (i == 9)
        data = Counting()
        def count(use):
            data.calls = 0
            use()
            return data.calls
        def caught():
            try: run(data)
            except IndexError: logging.exception("bad batch")
        print(count(caught) == count(lambda: next(iter(DataLoader(data, 4)))))
    """
    result = watch(source)
    assert (result.stdout, result.finding["samples"]) == ("True\n", [9])


@needs_seccomp
def test_samples_are_loaded_again_when_the_handler_exits():
    """As Hydra does. With a collate function of the job's own, only that can name the sample."""
    result = watch("""
        data = [(torch.ones(4), 3 * (i == 9)) for i in range(64)]
        try:
            run(data, collate_fn=lambda rows: torch.utils.data.default_collate(rows[::-1]))
        except Exception as error:
            print(error)
            sys.exit(1)
    """)
    assert (result.finding["code"], result.finding["samples"]) == ("label-out-of-range", [9])
    assert len(result.report["findings"]) == 1


def test_a_name_that_is_not_utf8_keeps_its_sample():
    result = watch("""
        class Files(Dataset):
            def __len__(self): return 8
            def __getitem__(self, i):
                name = os.fsdecode(b"caf\\xe9")
                if i == 5: raise ValueError(f"cannot decode {name}")
                return torch.ones(4), 0
        run(Files())
    """)
    assert result.finding["samples"] == [5]
    assert "cannot decode caf\\udce9" in result.finding["title"]


def test_no_weight_is_looked_up_through_its_module():
    """ZeRO-3 gathers a weight on such a look-up, and so would wait for the other ranks."""
    result = watch("""
        import collections
        class Gathering(collections.OrderedDict):
            def __getitem__(self, name):
                if failed: print("gathered")
                return super().__getitem__(name)
        failed, layer = [], torch.nn.Linear(4, 3)
        layer._parameters = Gathering(layer._parameters)
        try:
            layer(torch.ones(2, 5))
        finally:
            failed.append(True)
    """)
    assert (result.stdout, result.finding["code"]) == ("", "shape-mismatch")


@pytest.mark.parametrize("way", ["", "try: fail()\nfinally: dist.destroy_process_group()"])
def test_a_ranks_traceback_is_out_before_it_is_examined(way):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        class Stream:
            def write(self, text):
                if "Traceback" in text:
                    names = os.listdir(os.environ["TORCHMEDIC_PROBE_FOLDER"])
                    ours = [name for name in names if f"-{os.getpid()}." in name]
                    print([n for n in ours if "error" in n or "exit_snapshot" in n], flush=True)
            def flush(self): pass
        def fail(): raise RuntimeError("CUDA error: device-side assert triggered")
        if dist.get_rank(): __import__("time").sleep(600)
        sys.stderr = Stream()
    """
    name = jobs.script(PRELUDE + textwrap.dedent(source) + (way or "fail()"))
    result = jobs.watched(*jobs.torchrun(), name)
    assert result.stdout == "[]\n"
    assert (result.finding["rank"], result.finding["location"]["file"][-8:]) == (0, "train.py")
