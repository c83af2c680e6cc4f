"""What the report page costs, in CPU time: at start-up, at a run's end, and in each step.

python benchmarks/report_page.py
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from torchmedic import probe
from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.probe.schema.curves import Curve

STEPS = 1_000_000
CURVE = f"""
import os, time
from torchmedic.probe.core.loss_history import LossHistory
from torchmedic.probe.core.session import Session
from torchmedic.probe.core.settings import ProbeSettings
from torchmedic.probe.core.watcher import Watcher
from torchmedic.probe.watchers.curves.recorder import CurveRecorder

session = Session(ProbeSettings(os.environ))
session.start()
history, recorder, spent, due = LossHistory.current(), CurveRecorder(Watcher("curves"), None), 0, 2
for step in range({STEPS}):
    history.losses.append((step, 1 / (step + 1)))
    history.rates.append((step, 0.001))
    if step + 1 == due:
        session.progress.steps, started = due, time.thread_time()
        due += recorder.copy()
        spent += time.thread_time() - started
recorder.copy()
recorder.save()
print(spent)
"""


def timed(what, work):
    started = time.process_time()
    result = work()
    size = f", {len(result) / 1000:,.0f} kB" if isinstance(result, str) else ""
    print(f"{what}: {(time.process_time() - started) * 1000:.0f} ms{size}")


def main():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
    import pages

    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, probe.FOLDER: folder}
        spent = float(subprocess.check_output([sys.executable, "-c", CURVE], env=variables))
        (saved,) = (path.read_bytes() for path in Path(folder).glob("*.curves.json"))
    print(f"the curve: {spent / STEPS * 1e6:.2f} us a step, {len(saved) / 1000:.0f} kB on disk")
    curve = Evidence([msgspec.convert(msgspec.json.decode(saved)["curves"][0], Curve)])

    timed(
        "while the job starts", lambda: importlib.import_module("torchmedic.reports.html").prepare()
    )
    from torchmedic.reports.html import as_html

    healthy = Diagnosis(outcome="healthy", steps=STEPS)
    timed("a healthy run's page", lambda: as_html(healthy, curve, charts=False))
    timed("the same with its chart", lambda: as_html(healthy, curve))
    hung = Diagnosis(outcome="hung", findings=(pages.finding(code="stalled", ranks=(7,)),))
    ranks = Evidence(pages.stuck(4096, 7))
    timed("a hang of 4,096 ranks", lambda: as_html(hung, ranks))


if __name__ == "__main__":
    main()
