"""What the monitor writes to TensorBoard."""

import math
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from torch_backprop.inspection.monitoring import measures
from torch_backprop.inspection.monitoring.trace import GraphNode
from torch_backprop.inspection.monitoring.verdicts import Flow
from torch_backprop.inspection.text import as_markdown

_LAYOUT = {
    "Backward": {
        "log10 of the gradient norm at each layer": "log10_gradient_norm",
        "Gain: gradient out over gradient in": "gradient_gain",
    },
    "Forward": {
        "Mean of each layer's output": "activation_mean",
        "Standard deviation": "activation_std",
        "Share of dead units": "dead",
        "Share of saturated outputs": "saturated",
    },
    "Parameters": {"Update over weight": "update_ratio", "Gradient norm": "parameter_gradient_norm"},
}
_MOST_COLUMNS, _MOST_LABELS = 512, 60
_SECONDS_BETWEEN_MAPS = 30  # drawing one takes as long as many small steps


class Dashboard:
    def __init__(self, writer: Any) -> None:
        self.writer = writer
        self._columns: list[tuple[int, dict[str, float]]] = []
        self._drawn_at, self._undrawn = time.monotonic(), False
        charts = {
            group: {title: ["Multiline", [f"^{prefix}/"]] for title, prefix in members.items()}
            for group, members in _LAYOUT.items()
        }
        writer.add_custom_scalars(charts)

    def say(self, sentence: str, step: int) -> None:
        self.writer.add_text("alerts", as_markdown(sentence), step)
        self.writer.flush()  # the run may be about to end

    def histogram(self, tag: str, values: Tensor | None, step: int) -> None:
        if values is not None and (found := measures.histogram(values)):
            self.writer.add_histogram_raw(tag, *found, step)

    def layers(self, flows: Sequence[Flow], step: int) -> None:
        for flow in flows:
            figures, values = {"gradient_norm": flow.norm, "gradient_gain": flow.gain, **flow.shares}, flow.layer.output
            figures["log10_gradient_norm"] = (
                math.log10(flow.norm) if flow.norm else None
            )  # or most lines would lie on 0
            if values is not None:
                figures |= {"activation_mean": values.mean().item(), "activation_std": values.std(correction=0).item()}
            for prefix, value in figures.items():
                if value is not None:
                    self.writer.add_scalar(f"{prefix}/{flow.name}", value, step)
            self.histogram(f"activations/{flow.name}", values, step)
            self.histogram(f"activation_gradients/{flow.name}", flow.layer.gradient, step)
        if len(self._columns) == _MOST_COLUMNS:
            del self._columns[1::2]
        self._columns.append((step, {flow.name: flow.norm for flow in flows if flow.norm is not None}))
        self._undrawn = True
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_MAPS:
            self.heat_map()

    def parameter(self, name: str, values: Tensor, gradient: Tensor | None, step: int) -> None:
        self.histogram(f"weights/{name}", values, step)
        if gradient is not None:
            self.writer.add_scalar(f"parameter_gradient_norm/{name}", measures.norm(gradient).item(), step)
            self.histogram(f"gradients/{name}", measures.sample(gradient), step)

    def heat_map(self) -> None:
        names = list(dict.fromkeys(name for _, norms in self._columns for name in norms))
        if self._undrawn and names:
            self.writer.add_figure("gradient_flow", _heat_map(names, self._columns), self._columns[-1][0])
        self._drawn_at, self._undrawn = time.monotonic(), False

    def graph(self, nodes: dict[int, GraphNode], flows: Iterable[Flow]) -> None:
        """Arrows follow the gradient, and each layer's nodes share a box."""
        from tensorboard.compat.proto import event_pb2, graph_pb2

        boxes = {flow.layer: re.sub(r"[^\w.]+", "_", flow.name).strip("_") for flow in flows}
        graph = graph_pb2.GraphDef()
        names = {
            key: "/".join([*([boxes[node.layer]] if node.layer in boxes else []), f"{node.op}_{number}"]).replace(
                " ", "_"
            )
            for number, (key, node) in enumerate(nodes.items())
        }
        entries = {key: graph.node.add(name=names[key], op=f"{node.op}Backward") for key, node in nodes.items()}
        for key, node in nodes.items():
            for receiver in filter(entries.__contains__, node.sends_to):
                entries[receiver].input.append(names[key])
        graph.versions.producer = 22  # as torch.utils.tensorboard writes
        self.writer.file_writer.add_event(event_pb2.Event(graph_def=graph.SerializeToString()))


def _heat_map(names: list[str], columns: Sequence[tuple[int, dict[str, float]]]) -> Any:
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    norms = np.array([[column.get(name, math.nan) for _, column in columns] for name in names])
    usable = np.isfinite(norms) & (norms > 0)
    logs = np.log10(np.where(usable, norms, 1))
    low, high = (math.floor(logs[usable].min()), math.floor(logs[usable].max()) + 1) if usable.any() else (0, 1)
    logs = np.where(usable, logs, np.where(norms == 0, low - 1, math.nan))

    figure = Figure(figsize=(6, 1.4 + 0.17 * min(len(names), _MOST_LABELS)), layout="constrained")
    axes, colours = figure.add_subplot(), matplotlib.colormaps["viridis"].with_extremes(under="black", bad="crimson")
    image = axes.imshow(logs, colours, aspect="auto", interpolation="nearest", vmin=low, vmax=high)
    rows = range(0, len(names), math.ceil(len(names) / _MOST_LABELS))
    steps = range(0, len(columns), math.ceil(len(columns) / 8))
    axes.set_yticks(rows, [names[row] for row in rows], fontsize=9, parse_math=False)
    axes.set_xticks(steps, [str(columns[step][0]) for step in steps])
    axes.set_xlabel("step")
    axes.set_title("Gradient norm (black: 0, red: not finite)", fontsize=10)
    figure.colorbar(image, ticks=MaxNLocator(integer=True), format="1e{x:.0f}")
    return figure
