"""Attaching to a model, and deciding what each step logs."""

import atexit
import functools
import logging
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_backprop.core import private
from torch_backprop.core.state import state
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.inspection.monitoring import measures, verdicts
from torch_backprop.inspection.monitoring.dashboard import Dashboard
from torch_backprop.inspection.monitoring.faults import Faults
from torch_backprop.inspection.monitoring.rerun import Rerun
from torch_backprop.inspection.monitoring.trace import SOMEWHERE, Layer, Sighting, Trace
from torch_backprop.inspection.monitoring.verdicts import Alert, Flow

_LONGEST_ACCUMULATION = 16  # steps to wait for the optimiser


class Hook:
    """A copy or a pickle of the model gets hooks that do nothing. Pickles name this class."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function is None:
            return
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._function)(*args)
        else:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class _Traces:
    """What one monitor is following in one thread."""

    trace: Trace | None = None
    retrace: Trace | None = None


class Monitor:
    """Logs each layer's gradients and activations every so many steps, and looks for NaN in every step.

    A step is a backward pass through the model, counted from 0 in `step`. `alerts` has what it has said so far.
    """

    def __init__(self, model: nn.Module, logdir_or_writer: Any, every: int = 100) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, not {model!r:.80}")
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a whole number of steps, 1 or more, not {every!r}")
        self._owns_writer = isinstance(logdir_or_writer, (str, os.PathLike))
        if self._owns_writer:
            from torch.utils.tensorboard import SummaryWriter

            logdir_or_writer = SummaryWriter(os.path.expanduser(logdir_or_writer))
        elif not hasattr(logdir_or_writer, "add_histogram_raw"):
            raise TypeError(f"expected a folder or a SummaryWriter, not {logdir_or_writer!r:.80}")
        self.writer, self.every, self.step = logdir_or_writer, every, 0
        self.alerts: list[Alert] = []
        self._model, self._board = model, Dashboard(self.writer)
        self._faults = Faults(self._report, self._retrace)
        self._in_backward: dict[int, set[Trace]] = {}
        self._before_update: tuple[int, dict[str, Tensor]] | None = None
        self._has_graph, self._parameters = False, list(model.parameters())
        self._handles = []
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # they take no hooks
                enter = Hook(functools.partial(self._enter, path))
                self._handles.append(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                self._handles.append(module.register_forward_hook(Hook(self._leave), always_call=True))
        atexit.register(self.close)

    def flush(self) -> None:
        """Bring `alerts` and the dashboard up to date. On a GPU this waits for it."""
        self._faults.settle(wait=True)
        self._log_updates()
        self._board.heat_map()
        self.writer.flush()

    def close(self) -> None:
        """Detach from the model. A writer that was passed in stays open."""
        if self._handles:
            atexit.unregister(self.close)
            while self._handles:
                self._handles.pop().remove()
            self.flush()
            if self._owns_writer:
                self.writer.close()

    @property
    def _thread(self) -> _Traces:
        return state.traces.setdefault(self, _Traces())

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        trace = self._thread.trace
        if trace is not None and trace.passing_over is not None and trace.running[0].module is not module:
            return
        if trace is None or trace.running[0].module is module:  # the second: Ctrl-C left a call unfinished
            trace = self._thread.trace = self._thread.retrace or self._start(module, (args, kwargs))
        if trace is not None:
            with private.no_function_modes(), torch.no_grad():
                trace.enter(path, module, (args, kwargs))

    def _start(self, module: nn.Module, inputs: Any) -> Trace | None:
        """Evaluation, a checkpoint's rerun, `check` and `summary` are not steps."""
        if (
            not torch.is_grad_enabled()
            or private.backward_pass_number() >= 0
            or private.transforms_active()
            or state.isolated
        ):
            return None
        if self._before_update and (self.step - self._before_update[0]).bit_count() == 1:  # 1, 2, 4 ... steps on
            self._log_updates()
        # A rerun needs the weights as they were, which a GPU cannot promise, and must not involve other processes.
        alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        can_rerun = alone and all(x.is_cpu for x in tensors_in(inputs))
        trace = Trace(self.step % self.every == 0, not can_rerun, self._note_backward)
        trace.rerun = None if trace.thorough else Rerun.of(module, inputs)
        return trace

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        trace = self._thread.trace
        if trace is None or trace.running[-1].module is not module:  # such as one that was passed over
            return
        with private.no_function_modes(), torch.no_grad():
            trace.leave(output)
        if not trace.running:
            self._thread.trace = None
            if trace is not self._thread.retrace:
                self._faults.examine(trace, "forward", self.step)

    def _retrace(self, trace: Trace, with_backward: bool) -> Trace:
        closer = self._thread.retrace = Trace(False, True, lambda _: None)
        try:
            trace.rerun.run(trace.dy if with_backward else {})
        finally:
            self._thread.retrace = None
        return closer

    def _note_backward(self, trace: Trace) -> None:
        number = private.backward_pass_number()
        if number not in self._in_backward:
            self._in_backward = {number: set()}
            private.call_after_backward(functools.partial(self._finish, self._in_backward[number]))
        self._in_backward[number].add(trace)

    def _finish(self, traces: set[Trace]) -> None:
        """Runs as backward ends, before any clipping."""
        self._in_backward, in_order = {}, sorted(traces, key=lambda trace: trace.number)
        if not self._handles:
            return
        if any(trace.skipped for trace in in_order):  # whatever matters ends up in a parameter's gradient
            gradients: list[Any] = [each.grad for each in self._parameters]
            total: Any = 0
            for each in filter(measures.is_measurable, gradients):
                total = total + abs(measures.witness(each))
            for trace in in_order:
                trace.backward.append(Sighting(SOMEWHERE, "", total))
        for trace in reversed(in_order):
            self._faults.examine(trace, "backward", self.step, trace is in_order[0])
            trace.dy, trace.rerun = {}, None
        if detailed := [trace for trace in in_order if trace.detailed]:
            with torch.no_grad():
                self._log(detailed)
        self.step += 1

    def _log(self, traces: list[Trace]) -> None:
        self._log_updates()
        layers = [layer for trace in traces for layer in trace.layers]
        if any(layer.output is not None and layer.output.is_meta for layer in layers):
            return
        flows = []
        for place, layer in enumerate(layers):
            # TensorBoard sorts by name, and its multi-line charts draw nothing for a name with parentheses.
            name = f"{place:0{len(str(len(layers) - 1))}} {layer.kind}" + (f" [{layer.path}]" if layer.path else "")
            flows.append(_flow(layer, name))
        self._board.layers(flows, self.step)
        if not self._has_graph:
            self._board.graph({key: node for trace in traces for key, node in trace.graph.items()}, flows)
            self._has_graph = True
        for trace in traces:
            trace.detailed = False  # a second backward pass logs nothing
        samples = {
            name: measures.sample(each) for name, each in self._model.named_parameters() if each.is_floating_point()
        }
        for name, parameter in self._model.named_parameters():
            if name in samples:
                self._board.parameter(name, samples[name], parameter.grad, self.step)
        self._before_update, self._parameters = (self.step, samples), list(self._model.parameters())
        for alert in verdicts.about_flow(self.step, flows):
            self._report(alert)

    def _log_updates(self) -> None:
        """Once the optimiser has moved the weights. While gradients accumulate, it has not."""
        if self._before_update is None:
            return
        step, samples = self._before_update
        ratios = {}
        with torch.no_grad():
            for name, parameter in self._model.named_parameters():
                before = samples.get(name)
                if (
                    before is not None
                    and parameter.requires_grad
                    and before.shape == (now := measures.sample(parameter)).shape
                ):
                    ratios[name] = ((now - before.to(now.device)).norm().item(), before.norm().item())
        if any(update for update, _ in ratios.values()):
            for name, (update, size) in ratios.items():
                if size:
                    self.writer.add_scalar(f"update_ratio/{name}", update / size, step)
        if any(update for update, _ in ratios.values()) or self.step >= step + _LONGEST_ACCUMULATION:
            self._before_update = None

    def _report(self, alert: Alert) -> None:
        """Each thing is said once. The worst layer of a slow decline changes from step to step."""
        trend = alert.kind in ("vanishing", "exploding")
        if not any(each.kind == alert.kind and (trend or each.module == alert.module) for each in self.alerts):
            self.alerts.append(alert)
            logging.getLogger("torch_backprop").warning(alert.sentence)
            self._board.say(alert.sentence, alert.step)


def _flow(layer: Layer, name: str) -> Flow:
    arriving, leaving = (math.hypot(*map(float, norms)) if norms else None for norms in (layer.arriving, layer.leaving))
    gain = leaving / arriving if arriving and leaving is not None else None
    return Flow(layer, name, arriving, gain, {kind: share.item() for kind, share in layer.shares.items()})
