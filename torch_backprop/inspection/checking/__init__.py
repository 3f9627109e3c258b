"""`check`: is this backward pass right, and if not, why?"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_backprop.core import private
from torch_backprop.inspection.checking.examination import Examination
from torch_backprop.inspection.checking.layers import calls_in
from torch_backprop.inspection.checking.report import Finding, Report
from torch_backprop.inspection.checking.subject import module_behind
from torch_backprop.inspection.isolation import isolated

__all__ = ["Finding", "Report", "assert_gradients", "check"]


def check(function: Callable[..., Any], /, *inputs: Any, second_order: bool = False, **keywords: Any) -> Report:
    """Check the gradients of `function(*inputs, **keywords)`, which may be any function or module.

    It checks the parameters and the inputs that require gradients, or every floating-point input if none does. The
    module, the inputs and the random generators are left as they were.
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"expected a function or a module to check, not {function!r:.80}")
    with torch.inference_mode(False), torch.enable_grad():
        report = _examine(function, inputs, keywords, second_order)
        if (model := module_behind(function)) is not None and next(model.children(), None) is not None:
            _name_the_layers(report, function, inputs, keywords, second_order)
    return report


def assert_gradients(
    function: Callable[..., Any], /, *inputs: Any, second_order: bool = False, **keywords: Any
) -> Report:
    """`check`, for tests. Raises an AssertionError with the report, and warns of anything that it cannot decide."""
    __tracebackhide__ = True
    report = check(function, *inputs, second_order=second_order, **keywords)
    if not report.ok:
        raise AssertionError(str(report))
    if report.undecided:
        warnings.warn(str(report), stacklevel=2)
    return report


def _examine(function: Callable[..., Any], inputs: Any, keywords: dict[str, Any], second_order: bool) -> Report:
    with isolated(module_behind(function) or nn.Module(), (inputs, keywords)) as (inputs, keywords):
        if any(tensor.is_meta for tensor in private.tensor_leaves((inputs, keywords))):
            raise ValueError("tensors on the meta device have no values to check")
        return Examination(function, inputs, keywords).run(second_order)


def _name_the_layers(report: Report, function: Any, inputs: Any, keywords: dict[str, Any], second_order: bool) -> None:
    """Check the layers alone, innermost first. A custom backward can have a fault that this model does not provoke."""
    findings: list[Finding] = []
    blamed: list[str] = []
    for call in calls_in(function, inputs, keywords):
        if (call.has_custom_backward or not report.ok) and not any(name.startswith(f"{call.name}.") for name in blamed):
            found = _examine(call.layer, call.args, call.kwargs, second_order).findings
            label = f"{call.name} ({type(call.layer).__name__})"
            findings += [dataclasses.replace(each, layer=label) for each in found]
            blamed += [call.name] if found else []
    if findings:
        spoiled = [each.argument for each in report.findings if each.error is not None]
        if spoiled:
            names = ", ".join(dict.fromkeys(spoiled[:6])) + (" and more" if len(spoiled) > 6 else "")
            report.notes.append(f"In the whole model, these get wrong gradients: {names}.")
        report.findings = findings
