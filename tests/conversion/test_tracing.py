"""Exporters and compilers see in a converted model, and exporters in a twin, what they see in PyTorch's own."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.jit._script import script  # no longer public, but PyTorch's own tools call them, as `add_graph` does
from torch.jit._serialization import load, save
from torch.jit._trace import trace

import torch_backprop as tb
from tests.cases import CASES
from tests.helpers import Call, assert_all_near, assert_near, our_nodes, run
from torch_backprop.inspection.isolation import tensors_in
from torch_backprop.nn.twin_modules import TWIN_CLASSES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


class Net(nn.Module):
    def __init__(self, nn):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
        self.drop, self.head = nn.Dropout(), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, x):
        h = self.features(x).flatten(2).mT
        return self.head(self.drop(torch.relu(h) + F.gelu(self.encoder(h))))


def onnx(model, x):
    return [node.op_type for node in torch.onnx.export(model, (x,), verbose=False).model_proto.graph.node]


def reloaded(traced, x):
    save(traced, stream := io.BytesIO())
    loaded = load(io.BytesIO(stream.getvalue()))
    return [node.kind() for node in traced.inlined_graph.nodes()], loaded(x).tolist()


def nodes(graph):
    return [(node.op, node.target) for node in graph.nodes]


def strict_export(model, x):
    if torch.__version__ < "2.14":
        pytest.skip("it cannot find parameters behind a weak reference")
    return nodes(torch.export.export(model, (x,), strict=True).graph)


GRAPHS = {
    "export": lambda model, x: nodes(torch.export.export(model, (x,)).graph),
    "strict export": strict_export,
    "onnx": onnx,
    "fx": lambda model, _: nodes(torch.fx.symbolic_trace(model).graph),
    "trace": lambda model, x: reloaded(trace(model, x, check_trace=False), x),
    "script": lambda model, x: reloaded(script(model), x),
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_the_graph_is_stocks(graph):
    x = torch.randn(2, 3, 8, 8)
    want = graph(Net(nn).eval(), x)
    for model in (tb.convert(Net(nn)), Net(tb.nn), tb.convert(Net(tb.nn))):
        before = [type(each) for each in model.modules()]
        assert graph(model.eval(), x) == want
        assert [type(each) for each in model.modules()] == before
        assert our_nodes(model(x))


@pytest.mark.parametrize("graph", ["export", "strict export", "fx", "trace", "script"])
@pytest.mark.parametrize("make", [lambda nn: nn.Linear(8, 2), lambda nn: nn.Sequential(nn.Linear(8, 2), nn.ReLU())])
def test_pytorchs_own_module_at_the_top(graph, make):
    graphs = []
    for build in (lambda: make(nn), lambda: tb.convert(make(nn)), lambda: make(tb.nn)):
        torch.manual_seed(0)
        graphs.append(GRAPHS[graph](build(), torch.ones(2, 8)))
    assert graphs[0] == graphs[1] == graphs[2]


LAYERS = {type(case.module(True)): case for case in CASES if type(case.module(True)) in TWIN_CLASSES.values()}


@pytest.mark.parametrize("case", LAYERS.values(), ids=lambda case: case.name)
def test_every_layer_is_scripted_if_pytorchs_is(case):
    stock, inputs = case.module(False).eval(), case.inputs()
    try:
        want = list(tensors_in(script(stock)(*copy.deepcopy(inputs))))
    except Exception:
        pytest.skip("PyTorch cannot script it")
    for model in (tb.convert(stock), case.module(True).eval()):
        assert_all_near(list(tensors_in(script(model)(*copy.deepcopy(inputs)))), want)


def test_a_trace_passes_its_own_check():
    trace(tb.convert(Net(nn).features.train()[::2]), torch.ones(2, 3, 128, 128))


def test_what_cannot_be_traced_says_to_revert():
    with pytest.raises(TypeError, match="revert"):
        script(tb.nn.Add())
    model = nn.Sequential(tb.nn.ReLU())
    model[0].register_forward_hook(lambda _, __, y: y + 1)
    with pytest.raises(TypeError, match="revert"):
        torch.fx.symbolic_trace(model)


def compiled_graphs(model, x, how=torch.compile):
    graphs = []

    def backend(module, _):
        parts = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
        graphs.append([node.target for each in parts for node in each.graph.nodes if node.op.startswith("call")])
        return module

    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = how(model, backend=backend)
    return graphs, (model if compiled is None else compiled)(x)


class Breaking(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(8, width)

    def forward(self, x):
        h = self.layer(x).relu()
        torch._dynamo.graph_break()
        return x + h.sum()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it compiles each instance with a patched forward on its own")
@pytest.mark.parametrize("how", [torch.compile, nn.Module.compile])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Net(nn), (2, 3, 8, 8)),
        (lambda: nn.Linear(8, 8), (2, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), (700, 1, 8)),
        (lambda: nn.Sequential(nn.Linear(8, 8), Breaking(3), nn.Tanh(), Breaking(3), nn.LayerNorm(8)), (2, 8)),
    ],
)
def test_compiling_a_converted_model_compiles_what_stock_does(make, shape, how):
    stock, x = make(), torch.randn(shape)
    (got, y), (want, stock_y) = (compiled_graphs(each, x, how) for each in (tb.convert(copy.deepcopy(stock)), stock))
    assert got == want
    assert_near(y, stock_y)


def test_a_compiled_twins_graph_does_not_grow_with_the_sequence():
    layer = Call(lambda _, x: tb.nn.functional.scaled_dot_product_attention(x, x, x))
    short, long = (compiled_graphs(layer, torch.randn(4, length, 8, requires_grad=True))[0] for length in (16, 512))
    assert list(map(len, short)) == list(map(len, long))


@pytest.mark.parametrize("converted_first", [False, True])
def test_a_compiled_part_of_a_converted_model(converted_first):
    torch.compiler.reset()
    stock, x = Net(nn).eval(), torch.randn(2, 3, 8, 8)
    model = tb.convert(copy.deepcopy(stock)) if converted_first else copy.deepcopy(stock)
    model.features = torch.compile(model.features, backend="aot_eager", fullgraph=True)
    assert_all_near(run(tb.convert(model), x, ours=True), run(stock, x, ours=False), 1e-4)
