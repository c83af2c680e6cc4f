"""The end of each `--help`: examples, and the command to use next."""

OVERVIEW = """\
where to start:
  it crashed, went NaN, hung or leaked  torchmedic run python train.py
  there is only a log                   torchmedic explain job.log
  did my edit fix it?                   torchmedic replay
  it does not learn                     torchmedic run --experiment train.py
  it worked yesterday                   torchmedic compare
  it is slow                            torchmedic profile --prove train.py
  what is my job doing?                 torchmedic status

`torchmedic COMMAND --help` gives a command's options, and examples.
"""

OF_COMMANDS = {
    "run": """
  torchmedic run python train.py --epochs 3
  torchmedic run --stop --replay torchrun --nproc-per-node 2 train.py

Options go before COMMAND. The exit status is the job's. `torchmedic status`
shows the job while it runs, and `torchmedic explain` its diagnosis again.
""",
    "status": """
  torchmedic status
  torchmedic status --watch .torchmedic/run-3

It shows a job that `torchmedic run` started. `torchmedic explain RUN_DIR` gives
the whole diagnosis, also before the job ends.
""",
    "explain": """
  torchmedic explain slurm-4411.out
  torchmedic explain --format brief .torchmedic/run-3

Exit status: 0 no error or warning, 1 some, 2 unreadable. Where a log does not
show the cause, `torchmedic run COMMAND` records more.
""",
    "profile": """
  torchmedic profile python train.py
  torchmedic profile --prove --steps 20 python train.py

Exit status: 0 no error or warning, 1 some, 2 could not tell.
""",
    "check": """
  torchmedic check python train.py

Exit status: 0 no error or warning, 1 some, 2 could not tell. Then start the
whole job with `torchmedic run COMMAND`.
""",
    "replay": """
  torchmedic replay
  torchmedic replay .torchmedic/run-3

It needs an exception or a NaN that `torchmedic run` recorded. Run it again
after an edit. Exit status: 0 gone, 1 reproduced, 2 could not tell.
""",
    "experiment": """
  torchmedic experiment
  torchmedic experiment --budget 300 .torchmedic/run-3

It needs a run that `torchmedic run` recorded.
""",
    "compare": """
  torchmedic compare
  torchmedic compare --replay .torchmedic/run-2 .torchmedic/run-3

`torchmedic runs` lists the runs that can be compared.
""",
    "runs": """
  torchmedic runs
  torchmedic runs --by-host logs/

`torchmedic explain RUN_DIR` gives one run's diagnosis.
""",
    "codes": """
  torchmedic codes non-finite
""",
    "mcp": """
  torchmedic mcp --skill > SKILL.md

An agent starts the server itself, given this in its settings:
  {"mcpServers": {"torchmedic": {"command": "torchmedic", "args": ["mcp"]}}}
""",
}
