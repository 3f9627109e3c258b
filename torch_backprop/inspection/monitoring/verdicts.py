"""Saying in one sentence what is wrong with a step."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch_backprop.inspection.monitoring.trace import INPUT, LOSS, SOMEWHERE, Layer, Sighting

VANISHING, EXPLODING, DEAD = 1e-6, 1e5, 0.95


class Alert(NamedTuple):
    step: int
    kind: str  # "forward", "backward" (both for NaN or inf), "dead", "vanishing" or "exploding"
    module: str  # its name in the model
    sentence: str

    def __str__(self) -> str:
        return self.sentence


class Flow(NamedTuple):
    """One layer's figures in a logged step."""

    layer: Layer
    name: str
    norm: float | None  # of the gradient that reaches its output
    gain: float | None
    shares: dict[str, float]


def first_fault(sightings: Sequence[Sighting], harmless: Collection[str] = ()) -> Sighting | None:
    """`harmless` names the layers whose infinities have come to nothing before, as a mask's do."""
    faults = (each for each in sightings if not math.isfinite(each.witness))
    return next((each for each in faults if math.isnan(each.witness) or str(each.layer) not in harmless), None)


def not_finite(step: int, direction: str, fault: Sighting) -> Alert:
    value, layer = "NaN" if math.isnan(fault.witness) else "inf", fault.layer
    if layer is INPUT:
        source = "was already in the model's input, before the forward pass"
    elif layer is LOSS:
        source = "first appeared in the backward pass, in the gradient that the loss sent to the model"
    elif layer is SOMEWHERE:
        source = f"appeared in the {direction} pass, but running that again did not show where"
    else:
        source = f"first appeared in the {direction} pass of {layer}"
        if fault.op and fault.op not in layer.kind and not layer.kind.startswith(fault.op):
            source += f", in the gradient of {fault.op}"
        parameters = layer.module.named_parameters(recurse=False) if layer.module and direction == "forward" else ()
        if bad := [name for name, parameter in parameters if not parameter.detach().isfinite().all()]:
            source += f", whose {bad[0]} is not finite"
    return Alert(step, direction, layer.path, f"Step {step}: {value} {source}.")


def about_flow(step: int, flows: Sequence[Flow]) -> Iterator[Alert]:
    reached = [flow for flow in flows if flow.norm is not None]
    if dead := next((flow for flow in flows if flow.shares.get("dead", 0) >= DEAD), None):
        words = f"{dead.shares['dead']:.0%} of whose units are 0 for the whole batch"
        yield Alert(step, "dead", dead.layer.path, f"Step {step}: gradients die in {dead.layer}, {words}.")
    norms = [flow.norm or 0.0 for flow in reached]
    if len(reached) < 2 or not all(map(math.isfinite, norms)) or not norms[-1]:
        return
    # Only the first layer tells: a residual branch may be all but closed on purpose.
    if norms[0] == 0 and not dead:
        if stop := next((flow for flow in reversed(reached) if flow.gain == 0), None):
            words = "which passes back only zeros"
            yield Alert(step, "dead", stop.layer.path, f"Step {step}: gradients die in {stop.layer}, {words}.")
    elif 0 < norms[0] < VANISHING * norms[-1]:
        yield _trend(step, "vanishing", reached, -1)
    if max(norms) > EXPLODING * norms[-1]:
        yield _trend(step, "exploding", reached[norms.index(max(norms)) :], 1)


def _trend(step: int, kind: str, flows: Sequence[Flow], sign: int) -> Alert:
    """Blames one layer if it does most of the harm, and otherwise the kind of layer that does most."""
    first, last = flows[0], flows[-1]
    orders = sign * (math.log10(first.norm or 1) - math.log10(last.norm or 1))
    harm = {flow.name: sign * math.log10(flow.gain) if flow.gain else 0.0 for flow in flows[1:]}
    by_kind = defaultdict(list)
    for flow in flows[1:]:
        by_kind[flow.layer.kind].append(flow)
    group = max(by_kind.values(), key=lambda members: sum(harm[flow.name] for flow in members))
    worst = max(group, key=lambda flow: harm[flow.name])
    if harm[worst.name] > orders / 2 or len(group) == 1:
        blame = f"mostly in {worst.layer}, whose gain is {worst.gain or 1:.2g}"
    else:
        gain = 10 ** (sign * sum(harm[flow.name] for flow in group) / len(group))
        blame = (
            f"mostly in {len(group)} {worst.layer.kind} layers with a gain of {gain:.2g} each, at worst {worst.layer}"
        )
    verb = "explode, growing" if sign > 0 else "vanish, shrinking"
    sentence = f"Step {step}: gradients {verb} by 1e{orders:.0f} on the way back to {first.layer}, {blame}."
    return Alert(step, kind, worst.layer.path, sentence)
