"""The script starts processes while it is being imported.

On Windows and macOS, and on Linux from Python 3.14 or under the `spawn` method, a new process
imports the main script again. Without a guard it runs the training code too, and tries to start
workers of its own. Python stops it, and the parent then reports a worker that exited or a broken
pipe.

Move the training code into a function, and call that under the guard:

    if __name__ == "__main__":
        main()

Dataset classes and collate functions stay at the top level, where workers can import them.
`freeze_support()`, which the message suggests, is only for frozen executables. `num_workers=0`
stops the error, and leaves the GPU waiting for data.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.rules import Claim, Effect, Evidence, claim, error_matches, place, rule
from torchmedic.rules.loader._worker_failures import loader_consequences

# Several workers print at once, so any one of these may be cut up by another's output.
MESSAGES = (
    "An attempt has been made to start a new process",
    "finished its bootstrapping phase",
    "not using fork to start your",
)


@rule(
    "missing-main-guard",
    anchors=MESSAGES,
    refines=("worker-killed", "sample-load-error"),
    leads_to=(Effect.ENDS_WORKER,),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    in_check = [each for each in evidence.failures() if each.calls("_check_not_importing_main")]
    facts = [fact for error in error_matches(evidence, *MESSAGES) for fact in error.cites]
    facts += in_check
    if not facts:
        return
    consequences = loader_consequences(evidence)
    stacks = ([frame for frame in each.frames if frame.own] for each in [*in_check, *consequences])
    own = next(filter(None, stacks), [])
    unguarded = next((frame for frame in own[:-1] if frame.function == "<module>"), None)
    yield claim(
        *facts,
        *consequences,
        title='the script starts worker processes without an `if __name__ == "__main__":` guard',
        explanation="A spawned worker imports the script again, so it reached the same line and "
        "tried to start workers of its own.",
        fix=[
            'Move the training code into `main()`, and call it under `if __name__ == "__main__":`. '
            "Leave dataset classes at the top level.",
            "`freeze_support()` is not needed. `num_workers=0` only hides it, and starves the GPU.",
        ],
        related=[place(unguarded, "runs again in every worker")],
        quotes=(),
    )
