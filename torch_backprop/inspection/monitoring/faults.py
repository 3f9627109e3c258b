"""Finding the first NaN or inf of a pass, without making a GPU wait."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.inspection.monitoring import verdicts
from torch_backprop.inspection.monitoring.trace import SOMEWHERE, Sighting, Trace
from torch_backprop.inspection.monitoring.verdicts import Alert


class _Pass(NamedTuple):
    step: int
    direction: str
    sightings: list[Sighting]
    copied: Tensor | None  # the witnesses that were on a GPU
    arrived: Any


class Faults:
    def __init__(self, report: Callable[[Alert], None], retrace: Callable[[Trace, bool], Trace]) -> None:
        self._report, self._retrace = report, retrace
        self._waiting: deque[_Pass] = deque()
        self._harmless: set[str] = set()
        self._spreading = False  # since a fault, and until a backward pass is clean

    def examine(self, trace: Trace, direction: str, step: int, is_last: bool = True) -> None:
        sightings: list[Sighting] = getattr(trace, direction)
        setattr(trace, direction, [])
        remote = [each.witness for each in sightings if isinstance(each.witness, Tensor)]
        if remote and remote[0].is_meta:
            return
        if remote:
            copied = torch.stack([each.to(remote[0].device) for each in remote]).to("cpu", non_blocking=True)
            arrived = torch.accelerator.current_stream(remote[0].device).record_event()
            self._waiting.append(_Pass(step, direction, sightings, copied, arrived))
        else:
            if (
                trace.skipped
                and trace.rerun
                and not self._spreading
                and verdicts.first_fault(sightings, self._harmless)
            ):
                closer = getattr(self._retrace(trace, direction == "backward"), direction)
                if verdicts.first_fault(closer, self._harmless):
                    sightings = closer
                elif direction == "backward" and not is_last:  # the parameters' gradients are spoilt by another call
                    sightings = [each for each in sightings if each.layer is not SOMEWHERE]
            self._waiting.append(_Pass(step, direction, sightings, None, None))
        self.settle(wait=False)

    def settle(self, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0].arrived is None or self._waiting[0].arrived.query()):
            step, direction, sightings, copied, arrived = self._waiting.popleft()
            if copied is not None:
                arrived.synchronize()
                values = iter(copied.tolist())
                sightings = [
                    each._replace(witness=next(values)) if isinstance(each.witness, Tensor) else each
                    for each in sightings
                ]
            self._judge(step, direction, sightings)

    def _judge(self, step: int, direction: str, sightings: list[Sighting]) -> None:
        fault = verdicts.first_fault(sightings, self._harmless if direction == "forward" else ())
        if fault is None:
            self._spreading &= direction == "forward"
        elif (
            direction == "forward"
            and math.isfinite(sightings[-1].witness)
            and not any(math.isnan(each.witness) for each in sightings)
        ):
            self._harmless.update(str(each.layer) for each in sightings if math.isinf(each.witness))
        elif not self._spreading:
            self._spreading = True
            self._report(verdicts.not_finite(step, direction, fault))
