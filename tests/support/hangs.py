"""Runs jobs that stand still, and acts on them while they do."""

import contextlib
import json
import shutil
import subprocess
import threading
from pathlib import Path

import psutil

import jobs
from torchmedic import api
from torchmedic.reports.json_report import as_json

STOP = ["--stop", "--hang-after", "1"]


def copy_job():
    shutil.copy(Path(__file__).with_name("hanging_job.py"), "train.py")


def launch(fault, ranks=2):
    copy_job()
    return [*jobs.torchrun(ranks), "train.py", fault]


def let_go_on():
    Path("go-on").touch()


def alarms(report):
    return [finding for finding in report["findings"] if finding["severity"] != "note"]


def codes_at(report):
    """Each error or warning: its code, its rank and the comment on its line."""
    return [
        (each["code"], each["rank"], (each["location"] or {}).get("code", "").partition("# ")[2])
        for each in alarms(report)
    ]


def explained(*logs):
    Path("merged.log").write_text("".join(logs))
    return json.loads(as_json(api.explain("merged.log")))


def left_behind():
    """The living processes of this test's job: nothing else runs train.py in its folder."""
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(Path.cwd()) and "train.py" in (process.info["cmdline"] or ())
    ]


class Running:
    def __init__(self, *command, flags=(), out="out", inside=()):
        self.out = Path(out)
        self.log = ""
        self.process = subprocess.Popen(
            [*inside, *jobs.TORCHMEDIC, "run", "--out", out, *flags, "--", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._limit = threading.Timer(jobs.SECONDS, self._kill)

    def __enter__(self):
        self._limit.start()
        return self

    def __exit__(self, *_):
        self._limit.cancel()
        self._kill()
        self.process.communicate()
        print(self.log)

    @property
    def status(self):
        return self.process.returncode

    def wait_for(self, words):
        """The first line of standard error, from here on, that holds the words."""
        for line in self.process.stderr:
            self.log += line
            if words in line:
                return line
        raise AssertionError(f"the job ended without saying {words!r}")

    def finish(self):
        self.log += self.process.stderr.read()
        self.process.wait()
        return json.loads((self.out / "report.json").read_text())

    def terminate(self):
        """A stuck loader worker outlives its parent, and would hold the pipe open."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        self.process.wait()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return self.finish()

    def _kill(self):
        if self.process.poll() is None:
            for process in psutil.Process(self.process.pid).children(recursive=True):
                process.kill()
            self.process.kill()
