"""The whole check of one function or module, without looking inside it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_backprop.inspection.checking import points
from torch_backprop.inspection.checking.causes import likely_cause
from torch_backprop.inspection.checking.differences import Comparison, Site
from torch_backprop.inspection.checking.probes import Probes
from torch_backprop.inspection.checking.report import Finding, Report, one_line, percent
from torch_backprop.inspection.checking.subject import Noise, Point, Subject, name_of, size_of

_MOST_DIAGNOSES = 6  # in a model, one wrong layer spoils the gradient of every parameter before it


def _cast(point: Point, like: Point | None = None) -> Point:
    dtypes = (
        [torch.float64 if x.is_floating_point() else x.dtype for x in point]
        if like is None
        else [x.dtype for x in like]
    )
    return [x.to(dtype) for x, dtype in zip(point, dtypes, strict=True)]


def _near(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return size_of((one - other).nan_to_num(0, 0, 0)) <= tolerance * size_of(other.nan_to_num(0, 0, 0))


class Examination:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.subject, self.report, self.noise = Subject(function, args, kwargs), Report(name_of(function)), Noise()

    def run(self, second_order: bool) -> Report:
        subject = self.subject
        self._choose_arguments()
        if not subject.wanted or not subject.outputs:
            return self.report
        start = self._in_float64()
        try:
            sites = self._sites(start)
        except Exception as error:
            if "use_reentrant" in str(error):
                self.report.undecided.append("reentrant checkpointing does not work with torch.autograd.grad.")
            else:
                self.report.findings.append(Finding("", "raises", f"Backward raises {one_line(error)}."))
            return self.report
        if not sites:
            return self.report
        self._compare(sites)
        self._probe(sites)
        if second_order and self.report.ok:
            self._differentiate_twice(sites[min(1, len(sites) - 1)])
        return self.report

    def _choose_arguments(self) -> None:
        """Those that require gradients. If no input does, also each input that turns out to have one."""
        subject, report = self.subject, self.report
        for slot in subject.wanted:
            if subject.point[slot].is_complex():
                report.undecided.append(f"{subject.names[slot]} is complex.")
        asked = bool(subject.wanted) and subject.wanted[0] < subject.inputs
        usable = [slot for slot, x in enumerate(subject.point) if x.is_floating_point() and x.numel()]
        subject.wanted = [slot for slot in subject.wanted if slot in usable]
        subject.call(subject.point)  # an error here is the caller's own
        for slot in () if asked else [slot for slot in usable if slot < subject.inputs]:
            before, subject.wanted = subject.wanted, sorted([*subject.wanted, slot])
            if not self._has_gradient(slot):
                subject.wanted = before
                report.undecided.append(f"{subject.names[slot]} gets no gradient. If it should, set its requires_grad.")
        if not (subject.wanted or report.undecided):
            raise ValueError(f"{report.subject} was given no floating-point tensor, and has no parameter to check")
        outputs = subject.call(subject.point).outputs
        filled = [place for place, y in enumerate(outputs) if y.numel()]
        subject.outputs = [place for place in filled if outputs[place].requires_grad] or filled
        if not filled:
            report.undecided.append("it returns no floating-point values.")

    def _has_gradient(self, slot: int) -> bool:
        try:
            call = self.subject.call(self.subject.point)
        except RuntimeError:
            return False
        try:
            return self.subject.backward(call, [torch.ones_like(y) for y in call.outputs])[slot] is not None
        except Exception:  # which the check proper will report
            return True

    def _in_float64(self) -> Point:
        point = _cast(self.subject.point)
        try:
            self.subject.gradients(point, self.subject.values(point))
        except Exception as error:
            if any(x.dtype is not wide.dtype for x, wide in zip(self.subject.point, point, strict=True)):
                self.report.notes.append(
                    f"It does not run in float64, so small errors may be missed: {one_line(error)}."
                )
            return self.subject.point
        return point

    def _sites(self, start: Point) -> list[Site]:
        subject = self.subject
        sites = [given := Site(subject, start, self.noise, points.GIVEN)]
        if not all(_near(y, again, 1e-4) for y, again in zip(given.values, subject.values(start), strict=True)):
            self.report.undecided.append("equal calls give different results, even with the generators seeded.")
            return []
        if not any(dy.any() for dy in given.dy):
            self.report.undecided.append("none of its outputs is finite.")
            return []
        if moved := points.moved(given, subject.wanted):
            sites.append(Site(subject, moved, self.noise, points.MOVED))
        if small := points.small(sites[-1], subject.wanted):
            sites.append(Site(subject, small, self.noise, points.SMALL))
        return sites

    def _compare(self, sites: list[Site]) -> None:
        for slot in self.subject.wanted:
            name, results = self.subject.names[slot], [self._past_kinks(site, slot) for site in sites]
            wrong = [(site, each) for site, each in zip(sites, results, strict=True) if each.verdict == "wrong"]
            flat = results[0].verdict == "flat"
            decided = [each.error for each in results if flat or each.verdict in ("right", "wrong")]
            if wrong:
                self.report.findings.append(self._finding(slot, wrong))
            if decided:
                self.report.errors[name] = max(error if math.isfinite(error) else 1.0 for error in decided)
            else:
                self.report.undecided.append(f"differences in {name} are lost in rounding, kinks or the domain's edge.")
            if decided and results[0].verdict == "undecided":
                self.report.notes.append(
                    f"{name} was checked nearby: at the given point there is a kink, an edge or too small a slope."
                )

    def _past_kinks(self, site: Site, slot: int) -> Comparison:
        """Two kinks can cancel, as in relu(x) - relu(-x), and look smooth. A real mistake survives a nudge."""
        result = site.compare(slot)
        if (
            result.verdict == "wrong"
            and math.isfinite(result.error)
            and (nudged := points.moved(site, self.subject.wanted, 1e-3))
        ):
            again = Site(self.subject, nudged, self.noise).compare(slot)
            if again.verdict == "right":
                return Comparison("undecided", math.nan, None)
        return result

    def _finding(self, slot: int, wrong: list[tuple[Site, Comparison]]) -> Finding:
        name, errors = self.subject.names[slot], {site.where: each.error for site, each in wrong}
        site = next((site for site, _ in wrong if site.where == points.MOVED), wrong[0][0])
        cause, words = "wrong", ""
        if len(self.report.findings) < _MOST_DIAGNOSES:
            cause, words = likely_cause(site, slot, errors)
        where = points.SMALL if cause == "eps" else wrong[0][0].where
        if cause in ("missing", "not finite") or not math.isfinite(errors[where]):
            state = "missing" if cause == "missing" else f"not finite {where}, where the function is smooth"
            return Finding(name, cause, f"The gradient of {name} is {state}. {words}".strip())
        message = f"The gradient of {name} is off by {percent(errors[where])} {where}. {words}"
        return Finding(name, cause, message.strip(), errors[where])

    def _probe(self, sites: list[Site]) -> None:
        subject, site = self.subject, sites[min(1, len(sites) - 1)]
        own, found = _cast(site.point, like=subject.point), list(Probes(subject, site.point, site.dy, self.noise).run())
        lower = {
            str(x.dtype).removeprefix("torch.")
            for x, wide in zip(own, site.point, strict=True)
            if x.dtype != wide.dtype
        }
        if lower and not found:
            try:
                found += Probes(subject, own, site.dy, self.noise).run()
                found += self._precision(sites[:2], " and ".join(sorted(lower))) if self.report.ok else []
            except Exception as error:
                found.append(Finding("", "raises", f"In {lower.pop()}, backward raises {one_line(error)}."))
        writes = any(each.cause == "writes into dy" for each in found)  # which an expanded dy refuses too
        first_of_each = {each.cause: each for each in reversed(found) if not (writes and "expanded" in each.message)}
        self.report.findings += reversed(first_of_each.values())

    def _precision(self, sites: list[Site], dtype: str) -> list[Finding]:
        """Only the caller's dtype reaches a fast kernel. One unlucky kink does not strike at both points."""
        found: list[dict[str, Finding]] = []
        for site in reversed(sites):
            probes = Probes(self.subject, _cast(site.point, like=self.subject.point), site.dy, self.noise)
            wide = _cast(probes.point)
            pairs = zip(self.subject.values(probes.point), self.subject.values(wide), strict=True)
            if not all(_near(y, exact, 0.02) for y, exact in pairs) and self._is_random(wide):
                self.report.notes.append(
                    f"It draws other random numbers in {dtype}, which was therefore not compared with float64."
                )
                return []
            words = f"from float64 to {dtype}, which is more than rounding explains. The {dtype} code is wrong."
            differences = probes.differences(
                probes.expected, self.subject.gradients(wide, probes.dy), "precision", words
            )
            found.append({each.argument: each for each in differences})
            if not found[-1]:
                return []
            if any((each.error or 1) > 0.1 for each in found[-1].values()):  # far beyond a kink
                return list(found[-1].values())
        return [each for name, each in found[-1].items() if name in found[0]]

    def _is_random(self, point: Point) -> bool:
        one, other = (self.subject.call(point, seed).outputs for seed in (0, 1))
        return not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(one, other, strict=True))

    def _differentiate_twice(self, site: Site) -> None:
        """Checks the backward pass as a function of the arguments and of dy."""
        subject, count = self.subject, len(site.point)

        def backward(*tensors: Tensor) -> list[Tensor]:
            gradients = subject.backward(
                subject.call_on(list(tensors[:count])), list(tensors[count:]), create_graph=True
            )
            return [
                each if each.requires_grad else each + 0 * tensors[count].sum()
                for each in gradients
                if each is not None
            ]

        inputs = [x.detach().requires_grad_(slot in subject.wanted) for slot, x in enumerate(site.point)]
        inner = Examination(backward, [*inputs, *(dy.detach().requires_grad_() for dy in site.dy)], {})
        inner.subject.names = [*subject.names, *["dy"] * len(site.dy)]
        try:
            inner._choose_arguments()
            inner._compare(inner._sites(inner.subject.point)[:1])
        except Exception as error:
            self.report.findings.append(
                Finding("", "second order", f"Differentiating backward raises {one_line(error)}.")
            )
        self.report.undecided += [f"at second order, {each}" for each in inner.report.undecided]
        for each in inner.report.findings:
            size = "missing" if each.error is None else f"off by {percent(each.error)}"
            words = "Backward may use a saved intermediate, which has no history: recompute it from the inputs."
            self.report.findings.append(
                Finding(
                    each.argument,
                    "second order",
                    f"The derivative of backward with respect to {each.argument} is {size}. {words}",
                    each.error,
                )
            )
