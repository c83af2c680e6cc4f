"""`backward` ran into a graph that an earlier `backward` has freed.

Some tensor links this loss to an earlier one:

- State carried from step to step, such as an RNN's hidden state or a running loss. Detach it.
- A tensor computed once before the loop. Compute it in the loop, or under `torch.no_grad()`.
- One forward pass that feeds two `backward` calls, as in a GAN. Detach it for one of them, or add
  the losses and call `backward` once.

The message suggests `retain_graph=True`. That is right only for two backward calls within one step.
Across steps it makes each step backpropagate through all earlier ones, until memory runs out.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmedic.analysis import error_context, operator_names
from torchmedic.model.findings import Place
from torchmedic.probe.schema.error_context import CarriedTensor
from torchmedic.probe.schema.numerics import ReplayTrace
from torchmedic.rules import Claim, ErrorMatch, Evidence, error_matches, place, rule

ERROR = "Trying to backward through the graph a second time"
NO_RETAIN = (
    "Do not pass `retain_graph=True`, as the message suggests: each step would backpropagate"
    " through all earlier ones, and memory would grow."
)


@rule("graph-freed", anchors=(ERROR,))
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    freed = next((trace.rewrite.saver for trace in evidence.of(ReplayTrace) if trace.rewrite), None)
    name = operator_names.operator_name(freed.name) if freed else ""
    saved_at = place(freed.frame, f"this `{name}` is in the freed graph") if freed else None
    for error in error_matches(evidence, ERROR):
        if carried := error_context.context_of(error).carried:
            yield _with_carried_tensor(error, carried[0], saved_at)
        else:
            yield error.claim(
                title="backward reached a graph that an earlier backward has freed",
                explanation="A tensor links this loss to an earlier one: a hidden state or running "
                "loss carried between steps, a tensor computed before the loop, or one forward "
                "pass that feeds two losses.",
                fix=[
                    "Detach what is carried over (`state = state.detach()`), or compute it anew in"
                    " each step. For two losses, add them and call `backward` once.",
                    NO_RETAIN,
                ],
                related=[saved_at],
                quotes=(),
            )


def _with_carried_tensor(
    error: ErrorMatch, carried: CarriedTensor, saved_at: Place | None
) -> Claim:
    name = carried.name
    detached = f"tuple(t.detach() for t in {name})" if carried.is_sequence else f"{name}.detach()"
    if carried.how == "carried" and f"{name}.append(" in carried.frame.code:
        title = f"`{name}` keeps tensors of earlier steps, with their graphs"
        label = f"`{name}` grows here"
        fix = ["Empty it in each step, or `detach()` what it keeps for later steps.", NO_RETAIN]
    elif carried.how == "carried":
        title = f"`{name}` carries the last step's graph into this step"
        label = f"`{name}` is made from its own earlier value"
        fix = [f"Detach it after each step: `{name} = {detached}`.", NO_RETAIN]
    elif carried.how == "outside":
        title = f"`{name}` is computed once before the loop, so every step shares its graph"
        label = f"`{name}` is computed here"
        fix = [
            "Compute it inside the loop if it should be trained, else under `torch.no_grad()`.",
            "`retain_graph=True` would keep using a value made from stale weights.",
        ]
    else:
        title = f"`{name}` feeds two backward calls, and the first freed its graph"
        label = f"`{name}` is computed here"
        fix = [
            f"Use `{detached}` in the loss that should not train what made it, or add the losses"
            " and call `backward` once."
        ]
    return error.claim(
        title=title,
        explanation="Each `backward` frees the graph that it went through, and this one needs it.",
        fix=fix,
        confidence="confirmed" if saved_at else "likely",
        related=[
            place(carried.frame, label),
            place(carried.other_backward, "the first backward"),
            None if saved_at and saved_at.line == carried.frame.line else saved_at,
        ],
        quotes=(),
    )
