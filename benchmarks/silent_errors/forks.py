"""Runs jobs of alone.py, each forked from one process that has imported torch."""

import gc
import importlib
import json
import os
import sys

import alone
import torch

if __name__ == "__main__":
    importlib.import_module("torch._dynamo")  # each job's first optimizer would
    gc.freeze()
    for job, faulty in ((job, faulty) for job in sys.argv[1:] for faulty in (True, False)):
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        torch.manual_seed(0)
        effect = getattr(alone, job)(faulty)
        # Tearing torch down would take longer than the job.
        for module in [m for key, m in sys.modules.items() if key.endswith("probe.core.session")]:
            module.current_session().finish()
        print(json.dumps([job, faulty, effect, os.getpid()]), flush=True)
        os._exit(0)
