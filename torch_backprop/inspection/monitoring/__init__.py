"""`Monitor`: gradient flow in TensorBoard, and one sentence when it goes wrong."""

from torch_backprop.inspection.monitoring.monitor import Monitor
from torch_backprop.inspection.monitoring.verdicts import Alert

__all__ = ["Alert", "Monitor"]
