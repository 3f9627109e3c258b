"""PyTorch's own samples and error inputs for every twin."""

import copy
import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

import torch_backprop as tb
from tests.helpers import Call, cotangents, watch_backward
from torch_backprop.core.twins import TWINS
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.nn.twin_modules import TWIN_CLASSES

pytestmark = [pytest.mark.usefixtures("always"), pytest.mark.filterwarnings("ignore", "error:.*runs as written")]

NAMES = {ours.__name__ for ours in TWINS.values()} | {"mul", "upsample_nearest", "upsample_bilinear"}
OPS = [op for op in op_db if op.name.removeprefix("nn.functional.") in NAMES]
MODULES = [info for info in module_db if info.module_cls in TWIN_CLASSES]
LEFT_TO_PYTORCH = {"interpolate.bicubic", "interpolate.lanczos", "interpolate.inter-area", "Flatten", "flatten"}
DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32])


def label(op):
    return ".".join(filter(None, (op.name.removeprefix("nn.functional."), op.variant_test_name)))


def copied(values):
    def leaf(x):
        if x.layout is not torch.strided:
            return x
        same = torch.empty(0, dtype=x.dtype, device=x.device).set_(
            x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
        )
        return same.requires_grad_(x.requires_grad)

    copies = {id(x): leaf(x) for x in tensors_in(values)}
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: copies[id(x)], values)


def outcome(function, args, kwargs, parameters=()):
    """The outputs and gradients, or the type of the exception, and whether our backward ran."""
    args, kwargs = copied((args, kwargs))
    torch.manual_seed(0)
    try:
        outputs = list(tensors_in(function(*args, **kwargs)))
    except Exception as error:
        return type(error), None, False
    ran, differentiable = watch_backward(outputs), [y for y in outputs if y.requires_grad]
    sources = [x for x in (*tensors_in((args, kwargs)), *parameters) if x.requires_grad]
    try:
        gradients = torch.autograd.grad(differentiable, sources, cotangents(differentiable), materialize_grads=True)
    except (RuntimeError, ValueError):  # nothing to differentiate, or PyTorch has no such derivative
        gradients = None
    return outputs, gradients, bool(ran)


def compare(got, want, random, sample):
    if isinstance(want[0], type) or isinstance(got[0], type):
        assert got[0] is want[0], sample
        return
    assert [(y.shape, y.dtype) for y in got[0]] == [(y.shape, y.dtype) for y in want[0]], sample
    assert all(y.is_contiguous() for y, stock in zip(got[0], want[0], strict=True) if stock.is_contiguous()), sample
    assert want[1] is None or got[1] is not None, sample
    if random:
        return
    for mine, theirs in zip([*got[0], *(got[1] if want[1] else ())], [*want[0], *(want[1] or ())], strict=True):
        assert mine.layout == theirs.layout, sample
        mine, theirs = mine.detach().to_dense(), theirs.detach().to_dense()
        # Relative to the largest value. In float32 both sides round, and the samples include ill-conditioned ones.
        size = max(theirs.double().nan_to_num(0, 0, 0).abs().max().item(), 1) if theirs.numel() else 0
        atol = {torch.float64: 1e-7, torch.float32: 2e-4}.get(mine.dtype, 0) * size
        torch.testing.assert_close(
            mine, theirs, rtol=0, atol=atol, equal_nan=True, msg=lambda text: f"{text}\n{sample}"
        )


def is_random(name, kwargs, args=()):
    if name == "multi_head_attention_forward":
        return args[9] > 0
    return "dropout" in name.lower() or "rrelu" in name.lower() or kwargs.get("dropout_p", 0) > 0


def converted(op):
    model = tb.convert(Call(lambda _, args, kwargs: op.op(*args, **kwargs)))
    return lambda *args, **kwargs: model(args, kwargs)


@DTYPES
@pytest.mark.parametrize("op", OPS, ids=label)
def test_op_samples(op, dtype, device):
    ours, ran = converted(op), False
    for sample in op.sample_inputs(device, dtype, requires_grad=True):
        args = (sample.input, *sample.args)
        got = outcome(ours, args, sample.kwargs)
        compare(
            got, outcome(op.op, args, sample.kwargs), is_random(label(op), sample.kwargs, sample.args), sample.summary()
        )
        ran |= got[2]
    assert ran or label(op) in LEFT_TO_PYTORCH


@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=label)
def test_op_error_inputs(op):
    for error in op.error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises(error.error_type):
            converted(op)(sample.input, *sample.args, **sample.kwargs)


def module_samples(info, device, dtype):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=training)
        yield from ((sample, training) for sample in samples if sample.forward_input is not None)


@DTYPES
@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_module_samples(info, dtype, device):
    ran = False
    for sample, training in module_samples(info, device, dtype):
        made, call = sample.constructor_input, sample.forward_input
        stock, ours = (
            kind(*copy.deepcopy(made.args), **made.kwargs) for kind in (info.module_cls, TWIN_CLASSES[info.module_cls])
        )
        ours.to(device, dtype).train(training).load_state_dict(stock.to(device, dtype).train(training).state_dict())
        got, want = (outcome(each, call.args, call.kwargs, list(each.parameters())) for each in (ours, stock))
        rates = itertools.chain.from_iterable(
            (getattr(each, "p", 0), getattr(each, "dropout", 0)) for each in stock.modules()
        )
        random = is_random(info.name, {}) or (
            training and "Transformer" in info.name and any(isinstance(p, float) and p > 0 for p in rates)
        )
        compare(got, want, random, f"{stock} {sample.desc}")
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
        ran |= got[2]
    assert ran or info.module_cls.__name__ in LEFT_TO_PYTORCH


@pytest.mark.parametrize(
    "info", [info for info in MODULES if info.module_error_inputs_func], ids=lambda info: info.name
)
def test_module_error_inputs(info):
    kind = TWIN_CLASSES[info.module_cls]
    for error in info.module_error_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
    ):
        made, call = error.module_error_input.constructor_input, error.module_error_input.forward_input
        if error.error_on is ModuleErrorEnum.CONSTRUCTION_ERROR:
            with pytest.raises(error.error_type):
                kind(*made.args, **made.kwargs)
        else:
            module = kind(*made.args, **made.kwargs)
            with pytest.raises(error.error_type):
                module(*call.args, **call.kwargs)
