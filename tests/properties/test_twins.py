"""Every case, crossed with every property that a twin promises."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import TOLERANCE, Call, assert_all_near, assert_near, cotangents, our_nodes, run
from torch_backprop.core import Function, paths
from torch_backprop.core.twins import TWINS
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.nn.twin_modules import TWIN_CLASSES

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_case = over(CASES)
exact_cases = over([case for case in CASES if not case.random])
pure_cases = over([case for case in CASES if not (case.random or case.mutates or case.stock_error)])


def as_function(module, inputs):
    """The module as a repeatable function of its differentiable inputs and parameters, and those arguments."""
    names = [name for name, _ in module.named_parameters()]
    slots = [slot for slot, x in enumerate(inputs) if x.requires_grad]

    def function(*args):
        torch.manual_seed(0)
        given = dict(zip(slots, args, strict=False))
        parameters = dict(zip(names, args[len(slots) :], strict=True))
        outputs = torch.func.functional_call(
            module, parameters, tuple(given.get(slot, x) for slot, x in enumerate(inputs))
        )
        return tuple(y for y in tensors_in(outputs) if y.is_floating_point())

    return function, tuple(
        each.detach().requires_grad_() for each in (*(inputs[slot] for slot in slots), *module.parameters())
    )


@exact_cases
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_values_and_gradients_match_stock_in_float64(case, dtype, device, policy):
    got = run(case.module(True, device, dtype), *case.inputs(device, dtype), ours=True)
    assert {each.dtype for each in got if each is not None and each.is_floating_point()} == {dtype}
    want = run(case.module(False, device), *case.inputs(device, rounded_to=dtype), ours=False)
    assert_all_near(got, want, TOLERANCE[dtype] + case.stock_error)


@exact_cases
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(case, dtype, device):
    got = run(case.module(True, device, dtype), *case.inputs(device, dtype), ours=True)
    assert {each.dtype for each in got if each is not None and each.is_floating_point()} == {dtype}
    want = run(case.module(False, device), *case.inputs(device, rounded_to=dtype), ours=False)
    tolerance = TOLERANCE[dtype]
    if case.name.startswith(("Multihead", "Transformer")):
        # These are several layers, with rounding between them, so the yardstick is stock's error in the same dtype.
        stock = run(case.module(False, device, dtype), *case.inputs(device, dtype), ours=False)
        got, want, stock = ([torch.cat([y.detach().flatten() for y in each])] for each in (got, want, stock))
        tolerance = 2 * ((stock[0] - want[0]).norm() / want[0].norm()).item()
    assert_all_near(got, want, tolerance)


@exact_cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_dtypes_values_and_gradients_of_stock(case, dtype, device):
    def results(ours, inputs):
        module = case.module(ours, device, torch.float32)
        model = Call(torch.autocast(device, torch.bfloat16)(lambda m, *x: m.inner(*x)), inner=module)
        return run(model, *inputs, ours=ours)

    try:
        want = results(False, case.inputs(device, dtype))
    except RuntimeError as error:
        pytest.skip(f"PyTorch cannot: {error}")
    got = results(True, case.inputs(device, dtype))
    exact = run(case.module(False, device), *case.inputs(device, rounded_to=dtype), ours=False)
    assert [y.dtype for y in got] == [y.dtype for y in want]
    for mine, stock, truth in zip(got, want, exact, strict=True):
        # Eight steps of bfloat16. Where rounding costs stock more, that is the yardstick.
        allowed = max(8 * torch.finfo(torch.bfloat16).eps * truth.double().norm(), 2 * (stock - truth).double().norm())
        assert (mine - truth).double().norm() <= allowed


@over([case for case in CASES if case.true_gradient])
def test_gradcheck_to_second_order(case, device):
    function, args = as_function(case.module(True, device), case.inputs(device))
    assert our_nodes(function(*args))
    batched = not case.random and device == "cpu"
    assert torch.autograd.gradcheck(
        function, args, check_batched_grad=batched, fast_mode=sum(map(torch.numel, args)) > 150, nondet_tol=1e-12
    )
    assert torch.autograd.gradgradcheck(function, args, fast_mode=True, nondet_tol=1e-12)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


LAYOUTS = {
    "channels_last": channels_last,
    "reversed": lambda x: (
        x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))) if x.dim() else x
    ),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.stack([x, x])[1],
}


def meaningful_strides(y):
    return [stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1]


@exact_cases
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_input_strides_give_the_output_strides_of_stock(case, layout, device, policy):
    inputs = [LAYOUTS[layout](x.detach()).requires_grad_(x.requires_grad) for x in case.inputs(device, torch.float32)]
    got = run(case.module(True, device, torch.float32), *inputs, ours=True)
    assert_all_near(got, run(case.module(False, device), *case.inputs(device, rounded_to=torch.float32), ours=False))
    want = next(tensors_in(case.module(False, device, torch.float32)(*inputs)))
    if case.name.startswith("GRUCell") and (policy == "never" or not paths.accelerated(want)):
        want = want.contiguous()  # PyTorch follows the strides of the hidden state
    assert meaningful_strides(got[0]) == meaningful_strides(want)


@every_case
@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"])
def test_backward_takes_any_strides_repeats_and_writes_to_nothing(case, layout, device, always):
    function, args = as_function(case.module(True, device, torch.float32), case.inputs(device, torch.float32))
    outputs = function(*args)
    dys = [LAYOUTS.get(layout, lambda dy: dy.flatten()[0].expand(dy.shape))(dy) for dy in cotangents(outputs)]
    watched = [*args, *outputs, *dys]
    before = [each.detach().clone() for each in watched]
    first = torch.autograd.grad(outputs, args, dys, retain_graph=True)
    assert_all_near(first, torch.autograd.grad(outputs, args, [dy.contiguous() for dy in dys]))
    assert all(map(torch.equal, watched, before))


@exact_cases
def test_each_gradient_on_its_own(case, device, always):
    function, args = as_function(case.module(True, device, torch.float32), case.inputs(device, torch.float32))
    outputs = function(*args)
    together = torch.autograd.grad(outputs, args, cotangents(outputs))
    for wanted, want in enumerate(together):
        alone = [arg.detach().requires_grad_(slot == wanted) for slot, arg in enumerate(args)]
        pairs = [(y, dy) for y, dy in zip(function(*alone), cotangents(outputs), strict=True) if y.requires_grad]
        assert_near(torch.autograd.grad([y for y, _ in pairs], alone[wanted], [dy for _, dy in pairs])[0], want)


@pure_cases
def test_torch_func(case, device):
    function, args = as_function(case.module(True, device), case.inputs(device))
    stock, _ = as_function(case.module(False, device), case.inputs(device))
    everything, tangents = tuple(range(len(args))), tuple(cotangents(args))

    def loss(*args, function=function):
        return sum(y.sin().sum() for y in function(*args))

    def gradient(*args):
        return torch.autograd.grad(loss(*args, function=stock), args)

    assert_all_near(torch.func.grad(loss, everything)(*args), gradient(*args))
    jacobians = torch.func.jacrev(function, everything)(*args)
    assert_all_near(list(tensors_in(jacobians)), list(tensors_in(torch.autograd.functional.jacobian(stock, args))))
    products = [sum(torch.tensordot(j, t, t.dim()) for j, t in zip(row, tangents, strict=True)) for row in jacobians]
    assert_all_near(torch.func.jvp(function, args, tangents)[1], products)

    for slot, arg in enumerate(args):  # each argument in turn is the only batched one
        variants = [(*args[:slot], arg * factor, *args[slot + 1 :]) for factor in (1, 0.9)]
        batch = (*args[:slot], torch.stack([each[slot] for each in variants]), *args[slot + 1 :])
        got = torch.func.vmap(
            torch.func.grad(loss, everything), tuple(0 if each == slot else None for each in everything)
        )(*batch)
        assert_all_near(got, map(torch.stack, zip(*(gradient(*each) for each in variants), strict=True)))

    hessian_times_tangent = torch.func.jvp(torch.func.grad(loss, everything), args, tangents)[1]
    assert_all_near(hessian_times_tangent, torch.autograd.functional.vhp(loss, args, tangents)[1], 1e-9)


# torch.compile refuses every recurrent module, and runs PyTorch's own ops for the cells. One case of each other.
COMPILED = [case for case in CASES if not (case.random or case.name.startswith(("RNN", "LSTM", "GRU")))]


@over({case.name.partition("(")[0]: case for case in COMPILED if case.name[0].isupper()}.values())
def test_compiles_to_one_graph_with_our_backward_in_it(case, device):
    if "momentum=None" in case.name and torch.__version__ < "2.10":
        pytest.skip("PyTorch's own layer does not compile whole either")
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module, inputs = case.module(True, device), case.inputs(device)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    assert_all_near(run(compiled, *inputs, ours=False), run(case.module(True, device), *inputs, ours=True))
    assert any("autograd_function_apply" in graph.code for graph in graphs)


@every_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(case, reentrant, device, always):
    results = []
    for checkpointed in (False, True):
        function, args = as_function(case.module(True, device, torch.float32), case.inputs(device, torch.float32))
        outputs = checkpoint(function, *args, use_reentrant=reentrant) if checkpointed else function(*args)
        torch.autograd.backward(outputs, cotangents(outputs))
        results.append([*outputs, *(arg.grad for arg in args)])
    assert_all_near(*results)


@exact_cases
def test_without_gradients(case, device, always):
    inputs = case.inputs(device, torch.float32)
    want = list(tensors_in(case.module(False, device, torch.float32)(*inputs)))
    for mode in (torch.no_grad, torch.inference_mode):
        module = case.module(True, device, torch.float32)
        with mode():
            got = list(tensors_in(module(*[x.clone() for x in inputs])))
        assert_all_near(got, want)
        assert not any(y.requires_grad for y in got)


@over([case for case in CASES if "momentum=None" not in case.name])
def test_meta_device(case, always):
    got = run(case.module(True, "meta", torch.float32), *case.inputs("meta", torch.float32), ours=True)
    want = run(case.module(False), *case.inputs(), ours=False)
    assert [each.shape for each in got if each.is_meta] == [each.shape for each in want]


@over([case for case in CASES if case.name[0].isupper()])
def test_pickle_and_deepcopy(case):
    module = case.module(True)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module]
    results = [run(each, *case.inputs(), ours=True) for each in copies]
    assert_all_near(results[0], results[2])
    assert_all_near(results[1], results[2])


def subclasses(kind):
    return {kind, *(each for child in kind.__subclasses__() for each in subclasses(child))}


def test_every_function_and_module_has_a_case():
    modules = [case.module(True) for case in CASES]
    outputs = [module(*case.inputs()) for module, case in zip(modules, CASES, strict=True)]
    bases = {"NormFunction", "ResampleFunction", "StepFunction"}
    if not hasattr(torch.nn, "LinearCrossEntropyLoss"):  # it has no twin to compare with, and has a test of its own
        bases.add("LinearCrossEntropyFunction")
    functions = {
        op.__name__
        for op in subclasses(Function)
        if op.__module__.startswith(("torch_backprop.layers", "torch_backprop.losses"))
    }
    assert functions - bases == {node._forward_cls.__name__ for node in our_nodes(outputs)} - {"Copy"}
    without_a_backward = {tb.nn.Flatten, tb.nn.Transformer, tb.nn.TransformerEncoder, tb.nn.TransformerDecoder}
    assert set(TWIN_CLASSES.values()) - without_a_backward <= {
        type(each) for module in modules for each in module.modules()
    }


def test_functionals_have_the_signatures_of_their_twins():
    for stock, ours in TWINS.items():
        assert getattr(tb.nn.functional, ours.__name__) is ours
        assert pickle.loads(pickle.dumps(ours)) is ours
        in_pytorch = inspect.isfunction(stock) and stock.__module__.startswith("torch.")
        if in_pytorch and "args" not in (theirs := inspect.signature(stock).parameters):
            mine = inspect.signature(ours).parameters
            assert [(name, each.default) for name, each in theirs.items()] == [
                (name, mine[name].default) for name in list(mine)[: len(theirs)]
            ]


def test_every_other_name_is_stock():
    for ours, stock in ((tb.nn, torch.nn), (tb.nn.functional, torch.nn.functional)):
        for name in (name for name in dir(stock) if not name.startswith("_")):
            mine, theirs = getattr(ours, name), getattr(stock, name)
            assert mine is theirs or mine in (TWIN_CLASSES.get(theirs), TWINS.get(theirs), tb.nn.functional), name
