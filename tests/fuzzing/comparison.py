"""Running a program on both sides, and telling a fault from rounding.

After each line, stock's result is compared with ours and then overwritten by it. Both sides therefore meet every kink
and tie with the same bits, and each line's error is its own. Where results still differ, the program is run again in
float64 and with its last bits disturbed, to see how much of that difference the program itself makes of rounding.
"""

import contextlib
import functools
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import Tensor, nn

import torch_backprop as tb
from tests.fuzzing import vocabulary
from tests.fuzzing.builder import variables
from tests.helpers import Call
from torch_backprop.core import devices
from torch_backprop.core.state import state as thread_state
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.kernels import chains
from torch_backprop.kernels.cpu.matmul import zero_rows
from torch_backprop.kernels.cpu.pointwise import composition
from torch_backprop.memory import backward, policy, recipes

# By norm. PyTorch's Hardsigmoid has a float32 constant, even in float64.
TOLERANCE = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MARGIN = 8  # times the difference that rounding alone makes


class Difference(AssertionError):
    pass


@dataclass
class Run:
    results: dict = field(default_factory=dict)  # copies, by what they are
    tolerances: dict = field(default_factory=dict)
    strides: dict = field(default_factory=dict)
    failure: tuple | None = None  # where, and the exception
    ran: list = field(default_factory=list)  # our Functions, as their backward passes run
    replays: int = 0


# The errors of a long sum may all point one way, so some disturbances do: up, or as the value that a gradient is of.
UPWARDS, WITH_THE_VALUE = 4, 5


def _disturbed(x, seed, value=None):
    """About an ulp away. Zeros stay zero, and for seeds 1 and 2, equal values stay equal."""
    if seed == UPWARDS or (seed == WITH_THE_VALUE and value is not None):
        noise = x.sign() * (1 if seed == UPWARDS else (value - value.nanmean()).sign())
    elif seed < 3:
        noise = (x.double() * (1234.567 + seed) / x.double().abs().clamp(min=1e-30).sqrt()).sin().nan_to_num()
    else:
        noise = vocabulary.normal(seed, x.shape).to(x.device)
    return (x * (1 + 2 * torch.finfo(x.dtype).eps * noise)).to(x.dtype)


def _forward(program, names, run, leader, seed):
    last_uses = {name: number for number, line in enumerate(program.forward) for name in variables(line)}
    for number, line in enumerate(program.forward):
        run.failure = (line, None)
        exec(line, names)
        mentioned = list(tensors_in([names[name] for name in variables(line)]))
        dtypes = [x.dtype for x in mentioned if x.is_floating_point()] + [torch.bfloat16] * ("autocast" in line)
        dtypes += [torch.float32] * ("np.float32" in line or "torch.tensor" in line)
        for place, y in enumerate(tensors_in(names[variables(line)[0]])):
            key = f"result {place} of line {number}: {line}"
            run.results[key], run.tolerances[key] = y.detach().clone(), max(map(TOLERANCE.get, dtypes), default=0)
            run.strides[key] = [step for size, step in zip(y.shape, y.stride(), strict=True) if size > 1]
            _follow(y, leader.results.get(key) if leader else None, seed)
        mentioned = y = None
        for name in set(variables(line)):  # as a function's locals go, or nothing could be replayed
            if last_uses[name] == number and name.startswith("v") and name not in program.outputs:
                del names[name]
    run.failure = None
    return [names.pop(name) for name in program.outputs]


def _follow(y, ours, seed):
    if ours is None or ours.shape != y.shape or not y.is_floating_point():
        return
    own = y._base is None and 0 not in y.stride()
    wanted = _disturbed(ours, seed) if seed and own else ours
    if not torch.equal(y, wanted.to(y.dtype)) and (own or not seed) and 0 not in y.stride():
        y.data.copy_(wanted)
    if seed and (y.grad_fn or y.requires_grad):
        y.register_hook(lambda dy: dy if dy is None else _disturbed(dy, seed, ours))


def _backward(program, outputs, leaves):
    """Each gradient, by name."""
    outputs = [y for y in outputs if y.requires_grad]
    if not (outputs and leaves):
        return {}
    dys = [vocabulary.normal(90 + number, y.shape).bfloat16().to(y) for number, y in enumerate(outputs)]
    dys[0] = dys[0].flatten()[0].expand_as(dys[0]) if len(program.forward) % 5 == 0 else dys[0]  # as `sum` gives
    sources, how = list(leaves.values()), program.backward

    def gradients(outputs, dys, sources, **options):
        return torch.autograd.grad(outputs, sources, dys, materialize_grads=True, **options)

    if how in ("accumulate", "unwatched"):
        for _ in range(1 + (how == "accumulate")):
            torch.autograd.backward(outputs, dys, retain_graph=True)
        retained = {f"output {number}": y for number, y in enumerate(outputs) if y.retains_grad}
        return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in (leaves | retained).items()}
    if how in ("twice", "partial"):
        gradients(outputs, dys, sources[-1:] if how == "partial" else sources, retain_graph=True)
    first = gradients(outputs, dys, sources, create_graph=how == "double")
    found = dict(zip(leaves, first, strict=True))
    if again := [each for each in first if each.requires_grad and how == "double"]:
        weights = [vocabulary.normal(70, each.shape).bfloat16().to(each) for each in again]
        found |= {f"{name}, twice": each for name, each in zip(leaves, gradients(again, weights, sources), strict=True)}
    return found


def _noting(ran, ctx, dys):
    """A hook on each node would keep them from fusing."""
    ran.append(ctx._forward_cls.__name__)
    return backward.run(ctx, dys)


def execute(program, side, leader=None, seed=0, salt=0):
    """`leader` is the run whose values this one takes over after each line. A `seed` disturbs them."""
    run, names = Run(), vocabulary.names(side, salt, program.device)
    exec("\n".join(program.setup), names)
    given = {name: value for name, value in names.items() if variables(name)}
    state = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    for name, module in given.items():
        if isinstance(module, nn.Module):
            state |= {f"{name}.{key}": value for key, value in module.state_dict(keep_vars=True).items()}
    model = Call(lambda *_: _forward(program, names, run, leader, seed))
    model = tb.convert(model) if side == "ours" and program.interface == "convert" else model
    hooks = torch.autograd.graph.save_on_cpu() if program.backward == "save_on_cpu" else contextlib.nullcontext()
    try:
        with thread_state.changed("audit", []) as entries, hooks:
            outputs = model(*given.values())
        run.replays, run.failure = sum(bool(each() and each().plan) for each in entries), ("backward", None)
        with mock.patch.object(policy, "run_backward", functools.partial(_noting, run.ran)):
            gradients = _backward(program, outputs, {name: x for name, x in state.items() if x.requires_grad})
    except Exception as error:
        run.failure = (run.failure[0] if run.failure else "the end of forward", error.with_traceback(None))
        return run
    run.failure, loosest = None, max(run.tolerances.values(), default=0)
    found = {f"gradient of {name}": each.detach() for name, each in gradients.items()}
    found |= {f"buffer {name}": x for name, x in state.items() if not x.requires_grad and x.numel() < 5000}
    run.results |= found
    run.tolerances |= dict.fromkeys(found, loosest)
    return run


def _in_float64(program, leader=None):
    """No cast makes a copy there, so an edit may hit a tensor that is saved only in this run."""
    run = execute(program, "float64", leader)
    if run.failure and "modified by an inplace operation" in str(run.failure[1]):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            return execute(program, "float64", leader)
    return run


def _distance(a, b, where):
    return torch.linalg.vector_norm(torch.where(where, a.double() - b.double(), 0.0).nan_to_num(torch.inf)).item()


def _is_near(got, want, tolerance):
    if not want.is_floating_point() or want.numel() == 0:
        return torch.equal(got, want)
    wide = torch.promote_types(want.dtype, torch.float32)
    gap, size = (got.to(wide) - want.to(wide)).abs(), want.to(wide).abs()
    typical = size.flatten()[:: size.numel() // 101 + 1].median()
    # Element by element, so that an outlier cannot hide what happens to the rest.
    return bool((gap <= tolerance * (size + typical)).all()) or torch.equal(got, want)


def _beyond_rounding(key, ours, stock, others):
    """What is wrong with our result, if more than the differences among the other runs can explain."""
    got, want, tolerance = ours.results[key], stock.results[key], stock.tolerances[key]
    opinions, limits = [other.results[key] for other in others if key in other.results], torch.finfo(want.dtype)
    finite, size = torch.stack([each.isfinite() for each in (want, *opinions)]).all(0), want.double().abs()
    if not key.startswith("result") and not (finite.all() and (size.max() < limits.max**0.5 or got.isfinite().all())):
        return None  # an overflow on the way, whose spread depends on the order of the products and sums
    quiet = finite & (size <= 100 * size[finite & (size > 0)].median().nan_to_num(0))
    floor = limits.eps * _distance(want, torch.zeros_like(want), finite) + limits.tiny * want.numel()
    floor += 1e-14 * want.numel() ** 0.5  # the data are of order 1, and PyTorch rounds some tails this small to 0
    floor += 1e-10 * (want.dtype is torch.float64)  # nothing more exact can show what cancellation costs there
    if key.endswith(", twice"):  # differentiating a slope of 1 leaves an error of an ulp of 1
        floor += MARGIN * limits.eps * torch.linalg.vector_norm(stock.results[key.removesuffix(", twice")]).item()
    for part in (finite, quiet):
        allowed = tolerance * _distance(want, torch.zeros_like(want), part) + floor
        allowed += MARGIN * max((_distance(want, each, part) for each in opinions), default=0)
        if not (distance := _distance(got, want, part)) <= allowed:
            return f"the {key} is off by {distance:.3g}, where {allowed:.3g} is rounding"
    broken = torch.stack([~each.isfinite() for each in (want, *opinions)]).all(0)
    return f"the {key} is finite where stock's is not" if got[broken].isfinite().any() else None


def _check_by_second_opinion(program, ours, stock, keys):
    """Takes opinions one at a time, until they explain every difference."""
    others = []
    for seed in range(WITH_THE_VALUE + 1):
        others.append(execute(program, "stock", ours, seed) if seed else _in_float64(program, ours))
        if not (keys := [key for key in keys if _beyond_rounding(key, ours, stock, others)]):
            return
    exact = _in_float64(program).results  # on its own values, which shows where ours is the more exact
    for key in keys:
        errors = [(run.results[key].double() - exact[key]).norm() for run in (ours, stock)] if key in exact else [1, 0]
        if not errors[0] < errors[1] / 2:
            raise Difference(_beyond_rounding(key, ours, stock, others))


def _check_failures(ours, stock):
    """True if both sides got to the end. We may run what PyTorch has no kernel for, or cannot differentiate."""
    (line, error), (stock_line, stock_error) = ours.failure or (None, None), stock.failure or (None, None)
    if stock_error is None:
        if error is not None:
            raise Difference(f"{line} raised {error!r}")
        return True
    message = str(stock_error)
    lacks = "not implemented", "not supported", "Unsupported memory format", "could not create a primitive"
    lacking = any(words in message for words in lacks)
    if not (
        stock_line == "backward"
        or lacking
        or isinstance(stock_error, TypeError)
        or (line == stock_line and isinstance(error, type(stock_error)))
    ):
        raise Difference(f"stock raised {stock_error!r} in {stock_line}, and we raised {error!r} in {line}")
    return False


def _check_replay_is_exact(program, ours):
    """Half precision needs a tolerance that would hide a replay in the wrong dtype."""
    with mock.patch.object(recipes, "plan", return_value=None):
        stored = execute(program, "ours")
    assert not stored.replays
    for key, want in stored.results.items():
        got = ours.results[key]
        if not (_is_near(got, want, TOLERANCE[torch.float32]) or not want.isfinite().all()):
            raise Difference(f"the {key} is not what it is without replay")


def compare(program):
    """Raises `Difference`. Returns our run, or None if stock PyTorch refuses the program."""
    # On an accelerator, PyTorch may get about half the calls. Its noise would not be the noise that we expect.
    small = 300_000 if len(program.forward) % 3 == 0 and "seeded" not in "".join(program.forward) else 0
    chainer = composition.CHAINER._replace(patience=len(program.forward) % 5)  # at 0, kernels are fused at once
    with (
        warnings.catch_warnings(),
        mock.patch.object(devices, "small_bytes", return_value=small),
        mock.patch.dict(chains.chainers, cpu=chainer),
        mock.patch.multiple(zero_rows, _WORTHWHILE_MULTIPLICATIONS=0, _MOVE=0),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*runs as written")
        if program.device != "cpu" and execute(program._replace(device="cpu"), "stock").failure:
            return None  # a GPU answers a bad label by refusing all further work
        if program.repeat:
            execute(program, "ours", salt=1000)
        ours = execute(program, "ours")
        stock = execute(program, "stock", ours)
        finished, doubtful = _check_failures(ours, stock), []
        for key in filter(ours.results.__contains__, stock.results):
            got, want = ours.results[key], stock.results[key]
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                raise Difference(f"the {key} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
            if ours.strides.get(key) != stock.strides.get(key) and "seeded" not in key:
                raise Difference(f"the {key} has strides {ours.strides[key]}, not {stock.strides[key]}")
            if not _is_near(got, want, stock.tolerances[key]):
                if not want.is_floating_point():
                    raise Difference(f"the {key} differs")
                doubtful.append(key)
        if (
            doubtful
            and program.backward == "save_on_cpu"
            and execute(program._replace(backward="once"), "stock").failure
        ):
            return None  # hooks switch off PyTorch's check for edits, and both sides' gradients are then nonsense
        if doubtful:
            _check_by_second_opinion(program, ours, stock, [key for key in stock.results if key in doubtful])
        edits = any(
            not line.startswith(("with", "v")) or " = " not in line or ".data" in line for line in program.forward
        )
        if finished and ours.replays and max(stock.tolerances.values()) > TOLERANCE[torch.float32] and not edits:
            _check_replay_is_exact(program, ours)
        return ours if finished else None
