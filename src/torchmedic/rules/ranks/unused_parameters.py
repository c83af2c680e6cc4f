"""Some trainable parameters got no gradient, so DDP could not finish the step.

DistributedDataParallel waits for a gradient for every parameter that requires one. It notices a
missing one only in the next forward pass, so the line that raises is not the cause.

- A layer that is never used (a backbone's classifier, a pooler): delete it, or freeze it with
  `requires_grad_(False)` before wrapping the model.
- A layer that should be used: its output does not reach the loss. That is a bug in the model.
- A layer that only some batches use: this is what `find_unused_parameters=True` is for.
- A layer that was frozen or replaced after the model was wrapped: do that before.
- A step whose backward was skipped, or a forward pass outside `no_grad` that has none.

`find_unused_parameters=True` silences the error in the first three cases. It slows each step, and
a layer that was left out by mistake then never trains. `torchmedic run` names the parameters, and
so does `TORCH_DISTRIBUTED_DEBUG=INFO`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from torchmedic.analysis.error_context import context_of
from torchmedic.analysis.error_matches import anchored
from torchmedic.analysis.hangs import peer_errors
from torchmedic.analysis.ranks import ranks_of
from torchmedic.model import wording
from torchmedic.probe.schema.error_context import DdpReduction
from torchmedic.rules import Claim, ErrorMatch, Evidence, claim, error_matches, place, rule

UNUSED = anchored(
    ("prior iteration", "were not used", "graph has changed", "allreduced", "receive grad"),
    r"Expected to have finished reduction in the prior iteration"
    r"|LightningModule has parameters that were not used|Your training graph has changed in this"
    r"|Encountered gradient which is undefined, but still allreduced"
    r"|Parameter(?:s| indices) which did not receive grad",
)
NAMES = r"Parameters which did not receive grad for rank \d+:\s*([\w.]+(?:, *[\w.]+)*)"
INDICES = r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)( *\.\.\.)?"
ALREADY_FINDS_UNUSED = (
    r"Since `?find_unused_parameters=True`? is enabled|detection is already enabled"
)
MAX_LAYERS = 4


@rule(
    "unused-parameters",
    anchors=("Expected to have finished reduction", "which did not receive grad"),
)
def diagnose(evidence: Evidence) -> Iterator[Claim]:
    every = error_matches(evidence, *UNUSED)
    for seen in every:
        if (reduction := context_of(seen).reduction) and reduction.names:
            yield _from_probe(seen, reduction, every)
            return
    # Interleaving can cut a rank's message short; the longest has the names.
    if every:
        yield _from_message(evidence, max(every, key=lambda seen: len(seen.fact.text)), every)


def _from_probe(seen: ErrorMatch, reduction: DdpReduction, every: list[ErrorMatch]) -> Claim:
    names, layers = reduction.names, reduction.layers
    everything = len(names) == reduction.managed
    what = _listed([layer.path for layer in layers] or names)
    more = "At least " if re.search(r"\d \.\.\.", seen.fact.text) else ""
    why, fix = _cause(reduction, seen)
    built = None if everything or not layers else layers[0].built
    raised_at = seen.last.own_frame if seen.last else None
    cited = peer_errors.cited_facts(every)
    return claim(
        *seen.cites,
        *cited,
        title=f"{'no parameter got a' if everything else f'{what} got no'} gradient, so DDP could "
        "not finish the step",
        explanation=[
            ""
            if everything
            else f"{more}{len(names)} of the {reduction.managed} parameters that DDP waits for got "
            f"none: {_listed(names)}.",
            why,
        ],
        fix=fix,
        at=built,
        label=f"`{layers[0].path}` is built here" if built else "DDP noticed it here",
        related=[
            place(raised_at, "DDP noticed it in this later pass") if built else None,
            place(reduction.wrapped, "the model is wrapped here"),
        ],
        module=layers[0].path if len(layers) == 1 and not everything else None,
        ranks=ranks_of(cited),
        quotes=(),
    )


def _cause(reduction: DdpReduction, seen: ErrorMatch) -> tuple[str, list[str]]:
    if reduction.frozen or reduction.replaced:
        verb, done = ("Freeze", "frozen") if reduction.frozen else ("Replace", "replaced")
        return (
            f"They were {done} after the model was wrapped, and DDP still waits for them.",
            [f"{verb} them before wrapping the model, or wrap it again afterwards."],
        )
    if len(reduction.names) == reduction.managed:
        return "The forward pass before this one had no backward pass that reached the model.", [
            "Run a forward pass that needs no gradients under `torch.no_grad()`, and do not skip "
            "`backward` on some batches."
        ]
    late = (seen.fact.origin.step or 0) > 1 and not reduction.finds_unused
    why = "Earlier steps ended well, so only some batches or steps skip them." * late
    return why, _advice(seen.text)


def _from_message(evidence: Evidence, seen: ErrorMatch, every: list[ErrorMatch]) -> Claim:
    named = peer_errors.search_message(evidence, seen.fact, NAMES)
    numbered = peer_errors.search_message(evidence, seen.fact, INDICES)
    names = re.split(r", *", named[1]) if named else []
    indices = numbered[1].split() if numbered else []
    layers = sorted({name.rpartition(".")[0] or name for name in names})
    if layers:
        what = _listed(layers)
    elif indices:
        more = "at least " if numbered and numbered[2] else ""
        what = more + wording.count(len(indices), "parameter")
    else:
        what = "some trainable parameters"
    cited = peer_errors.cited_facts(every)
    return claim(
        *seen.cites,
        *cited,
        title=f"{what} got no gradient, so DDP could not finish the step",
        explanation=[
            f"DDP waits for every trainable parameter; {wording.count(len(names), 'is', 'are')} "
            "missing."
            if names
            else f"Among the trainable ones of `model.parameters()`, their indices are "
            f"{wording.listed(indices, 8)}."
            if indices
            else "DDP waits for a gradient for every trainable parameter.",
            "It notices only in the next forward pass, so the line that raised is not the cause.",
        ],
        fix=[
            ""
            if names
            else "To get the names, list the trainable parameters whose `.grad` is None after the "
            "first backward, or set `TORCH_DISTRIBUTED_DEBUG=INFO`.",
            *_advice(seen.text),
        ],
        module=layers[0] if len(layers) == 1 else None,
        ranks=ranks_of(cited),
        quotes=(),
    )


def _advice(text: str) -> list[str]:
    if "training graph has changed" in text:
        return [
            "`static_graph=True` promises that each step uses the same parameters, and this model "
            "does not. Replace it with `find_unused_parameters=True`."
        ]
    if re.search(ALREADY_FINDS_UNUSED, text):
        return [
            "`find_unused_parameters` is already on, so an output of `forward` does not reach the "
            "loss, or a backward was skipped. Return only what the loss uses, or detach the rest."
        ]
    return [
        "If they should train, make their output reach the loss. If not, delete them or call "
        "`requires_grad_(False)` before wrapping the model.",
        "Use `find_unused_parameters=True` only for layers that some batches skip: it slows each "
        "step, and hides a layer that never trains.",
    ]


def _listed(names: Iterable[str]) -> str:
    return wording.listed((f"`{name}`" for name in names), MAX_LAYERS)
