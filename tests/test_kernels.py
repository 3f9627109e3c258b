"""Each kernel against the formula that it stands in for, on awkward shapes."""

import copy
import inspect
import math
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import torch_backprop as tb
from tests.helpers import Call, assert_all_near, assert_near, kernels, launches, run
from torch_backprop.core import memory_format
from torch_backprop.core.packing import Packed
from torch_backprop.kernels import accelerated, failures, pack, pointwise, registry, simd, unpack
from torch_backprop.layers import attention, convolution, dropout, linear, noise, norm_gradient, rectifiers
from torch_backprop.layers.shape import rearranged
from torch_backprop.layers.sums import itself

pytestmark = pytest.mark.usefixtures("always")
formats = st.sampled_from([torch.contiguous_format, torch.channels_last])
channels = st.one_of(st.integers(1, 20), st.sampled_from([31, 33, 48, 65, 130]))


def unit_geometry(padding=(1, 1)):
    return convolution.Geometry((1, 1), padding, (1, 1), 1)


def in_float64(*args):
    return [arg.double() if torch.is_tensor(arg) else arg for arg in args]


@settings(max_examples=150)
@given(
    st.integers(1, 5),
    channels,
    channels,
    st.tuples(*[st.integers(1, 21)] * 2),
    st.tuples(*[st.integers(0, 3)] * 2),
    formats,
    formats,
    st.sampled_from([(3, 1), (5, 1), (3, 2), (4, 2)]),
)
def test_winograd(batch, inputs, outputs, size, padding, form, weight_form, algorithm):
    taps, stride = algorithm
    padding = padding if stride == 1 else (1, 1)
    size = [max(side, taps - 2 * pad) for side, pad in zip(size, padding, strict=True)]
    x = torch.randn(batch, inputs, *size).to(memory_format=form)
    weight, bias = torch.randn(outputs, inputs, taps, taps).to(memory_format=weight_form), torch.randn(outputs)
    geometry = unit_geometry(padding)._replace(stride=(stride, stride))
    dy = torch.randn(geometry.output_shape(x.shape, weight.shape)).to(memory_format=form)
    for formula, args in (
        (convolution.convolve, (x, weight, bias, geometry)),
        (convolution.convolve_transposed, (dy, weight, None, x.shape, geometry)),
        (convolution.weight_gradient, (dy, x, weight.shape, geometry)),
    ):
        with launches() as names:
            got = formula(*args)
        assert any("winograd" in name for name in names)
        assert_near(got, formula.__wrapped__(*in_float64(*args)))
    stock = F.conv2d(x, weight, bias, stride, padding)
    assert convolution.convolve(x, weight, bias, geometry).stride() == stock.stride()


@pytest.mark.parametrize(
    "shape", [(1, 9, 10, 9, 301), (1, 17, 16, 150, 6), (70, 5, 7, 4, 4), (2, 400, 200, 5, 5), (50, 70, 130, 8, 8)]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_in_many_blocks_and_slices(shape, stride):
    batch, inputs, outputs, *size = shape
    stock, x = torch.nn.Conv2d(inputs, outputs, 3, stride, 1), torch.randn(batch, inputs, *size).requires_grad_()
    with launches() as names:
        got = run(tb.convert(stock), x, ours=True)
    assert (names.count("ties.restore"), names.count("winograd_sums.repair")) == (2, 1)  # none of the three declined
    assert_all_near(got, run(tb.revert(stock).double(), x.double(), ours=False))


def strokes(background):
    """Thick bars and a diagonal band on a flat ground, as in handwriting."""
    x = torch.full((4, 1, 27, 26), background)
    x[:2, :, 5:12, 3:20], x[1:, :, 9:22, 11:17] = torch.rand(2, 1, 7, 17), 1.0
    x[3, 0] = torch.where((torch.arange(27)[:, None] + torch.arange(26) - 26).abs() < 5, 0.75, background)
    return x


@pytest.mark.parametrize("background", [0.0, -0.42])
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("norm", [torch.nn.Identity, torch.nn.BatchNorm2d])
@pytest.mark.parametrize("geometry", [(3,), (3, 2, 1), (4, 2, 1)])
def test_flat_backgrounds_and_zero_biases_break_ties_as_stock_does(background, form, norm, geometry):
    nn = torch.nn
    first, second = nn.Conv2d(1, 20, 3, padding=1), nn.Conv2d(20, 18, *geometry)
    nn.init.zeros_(first.bias), nn.init.zeros_(second.bias)
    model = nn.Sequential(first, norm(20), nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(3, 2))
    x = strokes(background).to(memory_format=form).requires_grad_()
    want = run(model, x, ours=False)
    # Stock's float32 weight gradient is itself 1e-5 out here, and its float64 convolution does not keep the ties in dx.
    want[2] = run(copy.deepcopy(model).double(), x.double(), ours=False)[2]
    with launches() as names:
        got = run(tb.convert(model), x, ours=True)
    assert names.count("winograd_loops.convolve") == 4
    assert_all_near(got[:3], want[:3])
    assert torch.equal(got[0] == 0, want[0] == 0)


def test_the_input_gradient_is_exactly_zero_outside_the_receptive_field():
    dy = torch.zeros(2, 5, 12, 12)
    dy[0, 3, 6, 5] = 1
    with launches() as names:
        dx = convolution.convolve_transposed(dy, torch.randn(5, 4, 3, 3), None, (2, 4, 12, 12), unit_geometry())
    assert "ties.restore" in names
    assert dx.count_nonzero() == dx[0, :, 5:8, 4:7].count_nonzero() == 4 * 9


@settings(max_examples=200)
@given(st.sampled_from([(3, 1), (3, 2), (4, 2)]), st.integers(0, 3), st.booleans(), formats, st.data())
def test_one_repeated_or_empty_field_in_a_noisy_image_is_found(algorithm, padding, transposed, form, data):
    (taps, stride), x = algorithm, torch.randn(1, 19, 14, 17)
    top, left, down, across = (data.draw(st.integers(0, most)) for most in (3, 14, 11, 14))
    patch = x[..., top : top + 3, left : left + 3].clone() * data.draw(st.sampled_from([0, 1]))
    x[..., top : top + 3, left : left + 3] = x[..., down : down + 3, across : across + 3] = patch
    kind = torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d
    layer = tb.convert(kind(19, 19, taps, stride, padding if stride == 1 else 1, bias=False))
    with launches() as names:
        got = layer(x.to(memory_format=form))[0, 0].flatten()
    assert "ties.restore" in names
    want = tb.revert(layer).double()(x.double())[0, 0].flatten()
    assert not got[want == 0].any()
    assert (got[:, None] == got)[(want[:, None] - want).abs() < 1e-13].all()


@pytest.mark.parametrize("kind", ["identity", "laplacian", "pruned"])
def test_filters_that_make_their_own_zeros_stay_exact(kind):
    x, weight = torch.randn(2, 4, 13, 13).relu().round(), torch.randn(4, 4, 3, 3)
    if kind == "identity":
        torch.nn.init.dirac_(weight)
    elif kind == "laplacian":
        weight[2] = torch.tensor([[1, 1, 1], [1, -8, 1], [1, 1, 1]])
    else:
        weight[1, 1:] = 0
    with launches() as names:
        assert torch.equal(tb.nn.functional.conv2d(x, weight), F.conv2d(x, weight))
    assert names == ["winograd_loops.convolve"]  # which declined


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_spreads_no_further_than_in_stock(value):
    x, layer = torch.randn(2, 3, 12, 12), torch.nn.Conv2d(3, 4, 3)
    x[1, 2, 0, 5] = value
    want = run(layer, x.requires_grad_(), ours=False)
    with launches() as names:
        assert_all_near(run(tb.convert(layer), x, ours=True), want)
    assert {"winograd_loops.convolve", "winograd_loops.correlate"} <= set(names)


@st.composite
def pools(draw):
    dims = draw(st.integers(1, 3))
    size = [draw(st.integers(4, 30 // dims)) for _ in range(dims)]
    taps = [draw(st.integers(1, 4)) for _ in range(dims)]
    options = (taps, [draw(st.integers(1, 3)) for _ in taps], [draw(st.integers(0, each // 2)) for each in taps])
    name, args = draw(
        st.sampled_from(
            [
                ("MaxPool", (*options, 1, False, draw(st.booleans()))),
                ("AvgPool", (*options, draw(st.booleans()), draw(st.booleans()))),
                ("AdaptiveAvgPool", ([draw(st.integers(2, 9)) for _ in taps],)),
            ]
        )
    )
    x = torch.randn(draw(st.integers(1, 3)), *size, draw(st.integers(1, 35))).movedim(-1, 1)
    return getattr(torch.nn, f"{name}{dims}d")(*args), x.contiguous() if draw(st.booleans()) else x


@given(pools(), st.booleans())
def test_pooling(pool_and_input, awkward):
    pool, x = pool_and_input
    if awkward:  # ties, NaNs and windows of nothing but -inf
        x = x.round().masked_fill(x > 1.5, math.nan).masked_fill(x < 0, -math.inf)
    want = run(pool, x.requires_grad_(), ours=False)
    with launches() as names:
        assert_all_near(run(tb.convert(pool), x, ours=True), want)
    assert sum(name.startswith(("pooling", "resampling")) for name in names) == 2
    with kernels("never"):
        assert_all_near(run(pool, x, ours=True), want)


@st.composite
def permuted(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 16, 37]), min_size=1, max_size=4))
    order = draw(st.permutations(range(len(shape))))
    return torch.randn(shape).permute(order)


@given(permuted(), st.data())
def test_broadcasting_and_sums(x, data):
    dims = tuple(data.draw(st.sets(st.integers(0, x.dim() - 1), min_size=1)))
    mean, scale = x.mean(dims, keepdim=True), torch.randn([data.draw(st.sampled_from([1, size])) for size in x.shape])
    with launches() as names:
        got = norm_gradient.normalized(x, mean, scale, 1.0, 0.5)
        total = norm_gradient.squared_deviation.sum(x, scale, dims=dims)
    assert len(names) == 3 or sum(size > 1 for size in x.shape) > 3  # the kernels have three loops
    assert_near(got, norm_gradient.normalized.function(*in_float64(x, mean, scale, 1.0, 0.5)))
    want = norm_gradient.squared_deviation.function(*in_float64(x, scale)).sum(dims, keepdim=True)
    assert_near(total, want)


def test_long_sums_do_not_drift():
    x = torch.full((3, 2, 700, 700), 0.1)
    for each in (x, x.to(memory_format=torch.channels_last)):
        with launches() as names:
            assert_near(itself.sum(each, dims=(0, 2, 3)), x.double().sum((0, 2, 3), keepdim=True), 5e-7)
        assert names[0].startswith("itself.sum")


@given(permuted())
def test_masks_are_the_same_bits_on_both_paths(x):
    keys = noise.new_key(x.device)
    for make in (lambda x: rectifiers.rectified(x)[1], lambda x: dropout.keep_mask(x, *keys, 0.4)):
        mask = make(x)
        assert isinstance(mask, Packed)
        with kernels("never"):
            written = unpack(make(x))
        assert torch.equal(unpack(mask), written)
        assert torch.equal(pack(written).data, mask.data)


@given(permuted(), st.sampled_from([2, 3, 4, 9, 16]))
def test_packing_loses_nothing(x, limit):
    values = torch.empty_like(x, dtype=torch.uint8).random_(limit)
    with launches() as names:
        packed = pack(values, limit)
    assert names == ["bit_loops.convert"]
    assert packed.data.numel() <= values.numel() // 2 + 8
    assert torch.equal(unpack(packed), values)


def test_dropout_masks_look_independent():
    n, bound = 1 << 20, 5 / 2**10  # five standard deviations
    first, second = (tb.nn.functional.dropout(torch.ones(n), 0.5) - 1 for _ in range(2))
    assert first.mean().abs() < bound
    assert (first * second).mean().abs() < bound
    assert all(
        (first * first.roll(lag)).mean().abs() < bound for lag in (*range(1, 40), *(1 << bit for bit in range(6, 19)))
    )


@given(*[st.sampled_from([1, 2, 7, 16, 33, 100, 300, 600])] * 3, st.booleans(), st.booleans(), st.integers(1, 2))
def test_product(rows, depth, columns, flip_a, flip_b, gap):
    a = torch.randn(depth, rows).T if flip_a else torch.randn(rows, depth * gap)[:, ::gap]
    b = torch.randn(columns, depth * gap)[:, ::gap].T if flip_b else torch.randn(depth, columns)
    bias = torch.randn(columns, 2)[:, 0]
    with launches() as names:
        assert_near(linear.product(a, b, bias), linear.product.__wrapped__(*in_float64(a, b, bias)))
    assert names == ["packed_product.product"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, torch.t, lambda b: b.repeat_interleave(2, 1)[:, ::2]])
def test_large_products_run_on_onednn(arrange):
    a, b, bias = torch.randn(1025, 1027), arrange(torch.randn(1027, 1027)), torch.randn(1027)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = linear.product(a, b, bias)
    assert any("mkldnn" in event.key for event in profile.key_averages())
    assert_near(got, linear.product.__wrapped__(*in_float64(a, b, bias)))


def test_an_edited_helper_changes_the_fingerprint(monkeypatch):
    before = registry.fingerprint(attention.attend.__wrapped__)
    monkeypatch.setattr(attention, "weights_of", attention.by_head)
    assert registry.fingerprint.__wrapped__(attention.attend.__wrapped__) != before


@pointwise
def exp(x):
    return torch.exp(x)


@pointwise
def log(x):
    return torch.log(x)


@pointwise
def log1p(x):
    return torch.log1p(x)


@pointwise
def expm1(x):
    return torch.expm1(x)


@pointwise
def tanh(x):
    return torch.tanh(x)


@pointwise
def erf(x):
    return torch.erf(x)


@pytest.mark.parametrize("formula", [exp, expm1, log, log1p, tanh, erf])
def test_vector_functions_are_right_to_a_few_units_in_the_last_place(formula):
    sizes = torch.cat(
        [torch.logspace(-44, 38, 4001), torch.linspace(0, 100, 20001), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([sizes, -sizes])
    with launches() as names:
        got = formula(x)
    assert names
    atol = 6e-7 if formula is erf else 2e-38  # erf is only ever added to 1
    torch.testing.assert_close(got, formula.function(x.double()).float(), rtol=6e-7, atol=atol, equal_nan=True)


def test_every_kernel_was_tested_against_the_formula_as_it_stands():
    """After editing a formula and its kernel, put the new fingerprint that this prints into `KERNELS`."""
    modules = [
        vars(module)
        for name, module in sys.modules.items()
        if name.startswith(("torch_backprop.layers", "torch_backprop.losses", "torch_backprop.kernels.bits"))
    ]
    for name, (*_, tested) in registry.KERNELS.items():
        formula = next(module[name] for module in modules if name in module)
        assert registry.fingerprint(inspect.unwrap(formula)) == tested, name


def test_an_edited_formula_loses_its_kernel():
    source = inspect.getsource(linear.product).replace("a @ b", "2 * a @ b")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="product was edited"):  # noqa: PT031
        patch.setattr(inspect, "getsource", lambda _: source)
        exec(source, namespace := {"accelerated": accelerated, "Tensor": torch.Tensor})
    assert torch.equal(namespace["product"](torch.ones(300, 300), torch.ones(300, 300)), torch.full((300, 300), 600.0))


SLOPE = 0.25


def leak(dy):
    return SLOPE * dy


def test_an_overridden_formula_is_compiled_in_its_turn(monkeypatch):
    @pointwise
    def leaky(dy, off):
        return torch.where(off, leak(dy), dy)

    monkeypatch.setattr(rectifiers, "blocked", leaky)
    x = -torch.ones(100_000, requires_grad=True)
    for slope in (0.25, 0.5):
        monkeypatch.setitem(globals(), "SLOPE", slope)
        with launches() as names:
            (dx,) = torch.autograd.grad(tb.nn.functional.relu(x).sum(), x)
        assert "leaky.evaluate" in names
        assert dx.unique().tolist() == [slope]


def test_a_formula_that_does_not_compile_runs_as_written(monkeypatch):
    monkeypatch.setattr(failures._Warned, "already", False)

    @pointwise
    def odd(x):
        return x.digamma()

    x = torch.rand(50)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(odd(x), x.digamma())
        assert torch.equal(odd(x), x.digamma())
    assert ["does not compile" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    ("policy", "size", "expected"), [("auto", 10, False), ("auto", 10**5, True), ("never", 10**5, False)]
)
def test_the_policy_picks_the_path(policy, size, expected):
    with kernels(policy), launches() as names:
        tb.nn.functional.relu(torch.randn(size))
    assert bool(names) == expected


def test_an_unknown_policy_is_refused():
    with kernels("sometimes"), pytest.raises(ValueError, match="auto, always, never or fused"):
        tb.nn.functional.relu(torch.randn(3))


def test_tracers_see_the_formula_and_not_a_kernel():
    model = tb.convert(torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU()))
    example, x = torch.randn(2, 2, 6, 6), torch.randn(2, 2, 6, 6, requires_grad=True)
    want = run(model, x, ours=True)
    tracers = (
        lambda m: make_fx(m)(example),
        lambda m: torch.export.export(m, (example,)).module(),
        torch.fx.symbolic_trace,
    )
    for trace in tracers:
        y = trace(copy.deepcopy(model))(x)
        assert_near(y, want[0])
        assert_near(torch.autograd.grad(y, x, torch.ones_like(y))[0], torch.autograd.grad(model(x).sum(), x)[0])


def test_kernels_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tb.nn.Conv2d(2, 2, 3)(torch.randn(1, 2, 8, 8))
    assert "torch_backprop::winograd_loops.convolve" in {event.key for event in profile.key_averages()}


def test_interpolation_modes_of_one_size_do_not_share_a_table():
    x = torch.randn(2, 3, 5, 7)
    for mode in ("nearest-exact", "bilinear", "nearest"):
        with launches() as names:
            assert_near(tb.nn.functional.interpolate(x, (8, 9), mode=mode), F.interpolate(x, (8, 9), mode=mode))
        assert names == ["resampling.in_panels"]


@st.composite
def convolutions(draw):
    dims, depthwise, groups = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.sampled_from([1, 1, 3]))
    taps, stride, dilation = (
        [draw(st.integers(1, most)) for _ in range(dims)] for most in (5 if dims < 3 else 2, 3, 2)
    )
    padding, inputs = [draw(st.integers(0, 3)) for _ in range(dims)], draw(channels) + depthwise
    size = [
        gap * (each - 1) + draw(st.integers(1, (300, 40, 6)[dims - 1]))
        for each, gap in zip(taps, dilation, strict=True)
    ]
    options = (
        inputs * (1 if depthwise else groups),
        inputs if depthwise else draw(channels) * groups,
        taps,
        stride,
        padding,
        dilation,
        inputs if depthwise else groups,
    )
    x = torch.randn(draw(st.integers(1, 5)), *size, options[0]).movedim(-1, 1)
    return getattr(torch.nn, f"Conv{dims}d")(*options), x.contiguous() if depthwise == draw(
        st.booleans()
    ) or not depthwise else x


@settings(max_examples=150)
@given(convolutions())
def test_planar_and_depthwise_convolution(layer_and_input):
    layer, x = layer_and_input
    with launches() as names:
        got = run(tb.convert(layer), x.requires_grad_(), ours=True)
    if memory_format(x) == torch.contiguous_format:
        assert sum(name.startswith(("planar", "depthwise", "winograd", "packed_product")) for name in names) == 3
    assert_all_near(got[:3], run(tb.revert(layer).double(), x.double(), ours=False)[:3])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("inputs", "side", "taps"), [(300, 8, 1), (7, 40, 1), (3, 16, 7), (2, 28, 7), (5, 7, 7)])
def test_planar_convolution_in_blocks_of_whole_images(inputs, side, taps, bias):
    layer, x = torch.nn.Conv2d(inputs, 21, taps, padding=taps // 2, bias=bias), torch.randn(22, inputs, side, side)
    with launches() as names:
        got = run(tb.convert(layer), x.requires_grad_(), ours=True)
    assert sum(name.startswith("planar") for name in names) == 3
    assert_all_near(got, run(tb.revert(layer).double(), x.double(), ours=False))


@given(channels, channels, st.sampled_from([(1, 1), (3, 7), (20, 31)]), formats, formats, st.booleans())
def test_pixelwise_convolution(inputs, outputs, size, form, weight_form, transposed):
    kind = torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d
    model = Call(lambda m, x: torch.cat([x, m.layer(x[:, 1:])], 1), layer=kind(inputs + 1, outputs + 1, 1))
    x = torch.randn(3, inputs + 2, *size).to(memory_format=form).requires_grad_()
    with launches() as names:
        got = run(tb.convert(model.to(memory_format=weight_form)), x, ours=True)
    assert form == torch.contiguous_format or names.count("packed_product.product") >= 2  # dy is contiguous
    assert_all_near(got, run(tb.revert(model).double(), x.double(), ours=False))


def on_both_paths(module, *inputs):
    """The kernels' results and names, and the formulas' results in float64."""
    with launches() as names:
        torch.manual_seed(0)
        got = run(module, *inputs, ours=True)
    with kernels("never"):
        torch.manual_seed(0)
        want = run(module.double(), *[x.double() if x.is_floating_point() else x for x in inputs], ours=True)
    return got, want, set(names)


lengths = st.sampled_from([2, 5, 16, 47, 49, 130, 300])


@given(
    lengths,
    lengths,
    channels,
    channels,
    st.sampled_from(["none", "causal", "added", "boolean"]),
    st.sampled_from([0, 0.3]),
)
def test_attention(queries, keys, width, value_width, masking, rate):
    q, k, v = (
        torch.randn(2, queries, 3, width).transpose(1, 2),
        torch.randn(2, 1, keys, width),
        torch.randn(3, keys, value_width),
    )
    mask = {"added": torch.randn(queries, keys), "boolean": torch.rand(2, 1, 1, keys) < 0.8}.get(masking)
    attend = tb.nn.functional.scaled_dot_product_attention
    module = Call(lambda _, *qkv: attend(*qkv, mask, rate, masking == "causal"))
    got, want, names = on_both_paths(module, *[each.requires_grad_() for each in (q, k, v)])
    assert {"attention.forward", "attention.backward"} <= names
    assert_all_near(got, want)


@given(
    st.sampled_from(["RNN", "LSTM", "GRU"]),
    channels,
    st.lists(st.integers(1, 6), min_size=1, max_size=15),
    st.booleans(),
)
def test_recurrent(name, hidden, lengths, bias):
    def forward(model, x):
        y, last = model.layer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return y.data, last

    module = Call(forward, layer=getattr(tb.nn, name)(5, hidden + 2, 2, bias=bias, bidirectional=True, dropout=0.2))
    got, want, names = on_both_paths(module, torch.randn(6, len(lengths), 5, requires_grad=True))
    assert {"recurrent.forward", "recurrent.recall", "recurrent.backward"} <= names
    assert_all_near(got, want)


@st.composite
def norms(draw):
    groups, size = draw(st.sampled_from([1, 2, 5])), draw(st.lists(st.sampled_from([2, 5, 16, 41]), max_size=2))
    count, affine = groups * draw(st.sampled_from([3, 8, 19])), draw(st.booleans())
    x = torch.randn(draw(st.integers(4, 7)), *size, count).movedim(-1, 1) + 3
    x = x.contiguous() if draw(st.booleans()) else x
    layers = [
        (tb.nn.BatchNorm2d if len(size) == 2 else tb.nn.BatchNorm1d)(count, affine=affine).train(draw(st.booleans())),
        tb.nn.LayerNorm(x.shape[1:], elementwise_affine=affine),
        *([tb.nn.RMSNorm(x.shape[1:], 1e-5, affine)] if x.is_contiguous() else []),
        *([tb.nn.GroupNorm(groups, count, affine=affine)] if size else []),
    ]
    layer = draw(st.sampled_from(layers))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer, x


@settings(max_examples=150)
@given(norms(), st.booleans())
def test_norms(layer_and_input, sliced):
    layer, x = layer_and_input
    how = (lambda m, x: torch.cat([x, m.layer(x)], 1)) if sliced else (lambda m, x: m.layer(x))
    with launches() as names:
        got = run(Call(how, layer=copy.deepcopy(layer)), x.requires_grad_(), ours=True)
    assert sum(name.startswith("norm_loops.differentiate") for name in names) == (layer.training or layer.affine)
    assert_all_near(got, run(Call(how, layer=tb.revert(layer).double()), x.double(), ours=False))


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("values", ["far from zero", "outliers first", "constant"])
def test_statistics_in_one_pass_do_not_cancel(values, form):
    x = torch.randn(64, 3, 64, 64) * (values != "constant") + (1e5 + 0.1 if values != "outliers first" else 0)
    if values == "outliers first":  # wherever a guess of the mean might look
        x[:, :, 0, :16][::4] = 1e4
    arguments = norm_gradient.Scheme((0, 2, 3), (0, 2, 3), 1e-5), None, None, 0.0
    with launches() as names:
        got = norm_gradient.statistics(x.to(memory_format=form), *arguments)
    assert names
    assert_all_near(got, norm_gradient.statistics.__wrapped__(x.double(), *arguments), 2e-6)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", [0, 77])
def test_running_averages_take_a_value_that_is_not_finite_as_stock_does(form, value, place):
    x, layers = torch.randn(6, 8, 10, 10), (tb.nn.BatchNorm2d(8), torch.nn.BatchNorm2d(8))
    x.view(-1)[place] = value
    with launches() as names:
        got, want = ([layer(x.to(memory_format=form)), *layer.buffers()] for layer in layers)
    assert any(name.startswith("norm_statistics") for name in names)
    assert_all_near(got, want)


@given(permuted(), st.data(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rearranging(x, data, dtype):
    x, order = x.to(dtype)[..., ::2], tuple(data.draw(st.permutations(range(x.dim()))))
    with launches() as names:
        got = rearranged(x, order)
    assert names == ["permutation.gather"]
    assert torch.equal(got, x)
    assert got.stride() == rearranged.__wrapped__(x, order).stride()


@given(permuted(), st.data(), st.sampled_from(["Softmax", "LogSoftmax"]))
def test_softmax(x, data, name):
    layer = getattr(tb.nn, name)(data.draw(st.integers(0, x.dim() - 1)))
    got, want, names = on_both_paths(layer, x.requires_grad_())
    assert {"softmax.forward", "softmax.backward"} <= names
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-5, atol=1e-5)  # some lines' gradients are 0


@given(
    st.lists(st.sampled_from([3, 16, 37]), min_size=2, max_size=3),
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
    st.sampled_from([None, 0.0, 0.2]),
)
def test_losses_over_labels(shape, reduction, weighted, smoothing):
    x, labels = torch.randn(shape, requires_grad=True), torch.randint(shape[1], (shape[0], *shape[2:]))
    labels.view(-1)[1::3] = -100
    options = {"weight": torch.rand(shape[1]) if weighted else None, "reduction": reduction}
    loss = (
        tb.nn.NLLLoss(**options) if smoothing is None else tb.nn.CrossEntropyLoss(**options, label_smoothing=smoothing)
    )
    got, want, names = on_both_paths(loss, x, labels)
    assert {"classification.losses", "classification.backward"} <= names
    assert_all_near(got, want)


def test_labels_that_go_bad_before_backward_reach_no_kernel():
    x, labels = torch.randn(20, 5, requires_grad=True), torch.zeros(20, dtype=torch.int64)
    loss = tb.nn.functional.cross_entropy(x, labels)
    labels.data[3] = 99
    with pytest.raises(RuntimeError, match="out of bounds"):
        loss.backward()


@given(channels, st.lists(st.integers(0, 5), min_size=1, max_size=9), st.sampled_from(["sum", "mean"]))
def test_embedding_bags(width, sizes, mode):
    ids, starts = torch.randint(6, (sum(sizes) + 1,)), torch.tensor([0, *sizes]).cumsum(0)
    got, want, names = on_both_paths(tb.nn.EmbeddingBag(6, width, mode=mode, padding_idx=2), ids, starts)
    assert "bags.add_rows" in names
    assert_all_near(got, want)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layer", [torch.nn.Upsample(scale_factor=1.7, mode="bilinear"), torch.nn.CircularPad2d(3)])
def test_resampling_in_many_bands(layer, form):
    x = torch.randn(2, 70, 90, 61).to(memory_format=form).requires_grad_()
    with launches() as names:
        assert_all_near(run(tb.convert(copy.deepcopy(layer)), x, ours=True), run(layer, x, ours=False))
    assert sum(name.startswith("resampling") for name in names) == 2


@pytest.mark.parametrize("groups", [1, 20])
def test_bfloat16_convolution_rounds_only_its_results(groups):
    layer, x = (
        torch.nn.Conv2d(20, 20, 3, groups=groups).bfloat16(),
        torch.randn(3, 20, 9, 9).bfloat16().requires_grad_(),
    )
    with launches() as names:
        got = run(tb.convert(layer), x, ours=True)
    assert simd.AMX or sum(name.startswith(("winograd_loops", "depthwise")) for name in names) == 3
    assert_all_near(got, run(tb.revert(layer).double(), x.double(), ours=False), 2**-8)
