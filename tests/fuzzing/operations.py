"""The arguments of every routed function. Each strategy returns them as source, for any of the function's spellings."""

import math

import torch
from torch.overrides import resolve_name

from tests.fuzzing.vocabulary import RANDOM
from torch_backprop.core import routing
from torch_backprop.core.layout import is_channels_last, memory_format

STRATEGIES = {}
SPELLINGS = sorted(name for function in routing._ROUTES if (name := resolve_name(function)))
_ALIASES = {"radd": "add", "iadd": "add", "rmul": "mul", "imul": "mul", "multiply": "mul", "expit": "sigmoid"}
OPERANDS = (-1, 2, -3, 0.5, -2.5, 0, 1, True, False, 2**31, -(2**33), 2**40, 1e-3, -1e6)
SLOPES = (0.2, -0.5, 1, -2, 3.0, 0)


def family(spelling):
    name = spelling.rpartition(".")[2].strip("_").removesuffix("_with_indices")
    name = name[:-2] if name[-2:] in ("1d", "2d", "3d") else name
    return _ALIASES.get(name, name)


def is_in_place(spelling):
    return spelling.endswith(("__iadd__", "__imul__")) or (spelling.endswith("_") and not spelling.endswith("__"))


def dims_of(spelling):
    return int(spelling.removesuffix("_with_indices")[-2])


def strategy(*names):
    def register(function):
        STRATEGIES.update(dict.fromkeys(names, function))
        return function

    return register


def call(b, spelling):
    """Write a call of this function, and return its result's name."""
    arguments = STRATEGIES[family(spelling)](b, spelling)
    function = spelling.replace("torch.nn.functional.", "F.")
    if function.startswith("torch.Tensor."):
        return b.let(f"{arguments[0]}.{function.rpartition('.')[2]}({', '.join(map(str, arguments[1:]))})")
    if function.removeprefix("F.") in RANDOM:
        function = f"twin({function})" if b.interface == "twins" else function
        return b.let(f"seeded({b.seed()}, {function})({', '.join(map(str, arguments))})")
    return b.let(b.routed(function, *arguments))


# ---- Arithmetic


@strategy("add", "mul")
def arithmetic(b, spelling):
    x = b.writable() if is_in_place(spelling) else b.value()
    kind = b.one_of("number", "tensor", "number", "tensor", "broadcast", "0-d", "integers")
    if kind == "number":
        other = b.number(*OPERANDS)
    elif kind == "tensor":
        other = b.like(x, mixes=True)
    else:
        shape = () if kind == "0-d" else [b.one_of(size, 1) for size in b[x].shape][b.integer(0, 1) :]
        integers = b.integers(-3, 3, b.one_of(shape, ())) + b.one_of("", " > 0") if kind == "integers" else None
        other = integers or b.data(shape, b.dtype(x, mixes=True), grad=not b.chance(4))
    if kind != "number" and not is_in_place(spelling) and b.chance(3):
        x, other = f"({other})", x
    scaled = spelling.endswith((".add", ".add_")) and b.chance(3)
    return x, other, *[f"alpha={b.number(-1, 2, 0.5, 2**33)}"] * scaled


@strategy("cat", "concat", "concatenate")
def cat(b, _):
    x = b.value()
    return f"[{', '.join([x, *[b.like(x, mixes=True) for _ in range(b.integer(0, 2))]])}]", b.dim(x)


@strategy("flatten")
def flatten(b, _):
    x = b.ranked(4)
    return b.let(f"{x}.transpose({b.integer(0, 2)}, 3)"), (start := b.integer(0, 2)), b.integer(start, 3)


# ---- Activations


def activation(*options, inplace=True):
    def draw(b, spelling):
        by_keyword = inplace and spelling.startswith("torch.nn.") and not is_in_place(spelling) and b.chance(3)
        x = b.writable() if by_keyword or is_in_place(spelling) else b.value()
        return x, *[b.number(*choices) for choices in options], *["inplace=True"] * by_keyword

    return draw


for _names, _strategy in {
    "relu relu6 selu silu mish hardsigmoid hardswish": activation(),
    "sigmoid tanh softsign logsigmoid tanhshrink sign": activation(inplace=False),
    "leaky_relu": activation(SLOPES),
    "elu celu": activation((1, 0.5, 2, 3.5)),
    "hardtanh": activation((-1, -2, -0.3, 0, -math.inf), (1, 0.3, 6, 2**33)),
    "threshold": activation((0, -1, 0.3, 2), (0, -3, 0.7, 2**33)),
    "softplus": activation((1, 2, -1, 0.5), (20, 1, -1), inplace=False),
    "hardshrink softshrink": activation((0.5, 1, 0, 0.3), inplace=False),
}.items():
    strategy(*_names.split())(_strategy)


@strategy("round")
def round_(b, _):
    return b.value(), *[f"decimals={b.number(1, -1, 0)}"] * b.chance(2)


@strategy("gelu")
def gelu(b, _):
    return b.value(), f"approximate={b.one_of('none', 'tanh')!r}"


@strategy("glu")
def glu(b, _):
    x = b.ranked(b.integer(2, 4))
    return b.narrowed(x, dim := b.integer(0, b[x].dim() - 1), max(b[x].shape[dim] // 2 * 2, 1)), b.spelled(dim)


@strategy("prelu")
def prelu(b, _):
    x = b.ranked(b.integer(2, 4))
    if b.backward == "double":  # PyTorch's first and second derivatives take different sides at 0
        x = b.let(f"{x} - 0.37")
    return x, b.weight(x, b.one_of(1, b[x].shape[1]))


@strategy("softmax", "log_softmax", "softmin")
def softmax(b, _):
    return (x := b.value()), b.dim(x)


@strategy("dropout")
def dropout(b, spelling):
    inplace = b.chance(3)
    x = b.writable() if inplace else b.value()
    x = x if spelling.endswith("dropout") else b.ranked(dims_of(spelling) + 2, x)
    return x, b.one_of(0.5, 0.1, "np.float32(0.25)", 0, 1), not b.chance(5), *["inplace=True"] * inplace


@strategy("rrelu")
def rrelu(b, _):
    return b.value(), b.one_of(0.1, 0, -1), b.one_of(0.3, 1), b.chance(2)


# ---- Products


def rows(b, rank=None, widest=256):
    return b.narrowed(b.ranked(rank or b.integer(2, 4)), -1, widest)


@strategy("linear")
def linear(b, _):
    x = rows(b, widest=1024)
    outputs = b.one_of(b[x].shape[-1], b[x].shape[-1] + 3, 17)
    return x, b.weight(x, outputs, b[x].shape[-1]), b.maybe(b.weight, x, outputs)


@strategy("matmul")
def matmul(b, _):
    x = rows(b)
    if b.chance(4):
        return (x := b.narrowed(x, -2, 128)), b.let(f"{b.like(x)}.mT")
    batch = b.one_of((), b[x].shape[:-2], b[x].shape[-3:-2])
    return x, b.data((*batch, b[x].shape[-1], b.one_of(b[x].shape[-1], 19)), b.dtype(x), scale=0.2)


@strategy("addmm")
def addmm(b, _):
    width = b[x := rows(b, 2)].shape[1]
    return b.weight(x, width) if not b.chance(4) else b.like(x), x, b.weight(x, width, width)


@strategy("bilinear")
def bilinear(b, _):
    width = b[x := rows(b, widest=16)].shape[-1]
    return x, b.like(x), b.weight(x, width, width, width), b.maybe(b.weight, x, width)


@strategy("conv", "conv_transpose")
def convolution(b, spelling):
    dims, transposed = dims_of(spelling), "transpose" in spelling
    x = b.narrowed(b.ranked(dims + 2), 1, 64)
    inputs, taps = b[x].shape[1], b.one_of(3, 3, 1, 2, 4, 5) if dims < 3 else b.one_of(1, 2, 3)
    groups = b.one_of(1, 1, 1, inputs, math.gcd(inputs, 2), inputs // math.gcd(inputs, 8))
    outputs, stride, gap = (
        groups * b.one_of(inputs // groups, 1 if groups > 1 else 18),
        b.one_of(1, 1, 2),
        b.one_of(1, 1, 2),
    )
    weight = b.weight(x, *((inputs, outputs // groups) if transposed else (outputs, inputs // groups)), *[taps] * dims)
    padding = b.number(gap * (taps // 2), 1, 0) if transposed or stride > 1 or not b.chance(4) else "'same'"
    last = (b.integer(0, stride - 1), b.spelled(groups), gap) if transposed else (b.spelled(gap), b.spelled(groups))
    return x, weight, b.maybe(b.weight, x, outputs), b.spelled(stride), padding, *last


@strategy("embedding", "embedding_bag")
def embedding(b, spelling):
    count = len(b[table := b.ranked(2)])
    padding = f"padding_idx={b.number(0, -1) if b.chance(2) else None}"
    if spelling.endswith("embedding"):
        ids = b.integers(0, count, (b.one_of(1, 4), max(count // 3, 1)))
        scaled = b.chance(3) and b.backward != "double"  # PyTorch's second derivative forgets the scale
        return ids, table, padding, f"scale_grad_by_freq={scaled}"
    ids, mode = b.integers(0, count, (count, 3)), b.one_of("sum", "mean", "max")
    factors = b.maybe(b.data, (count, 3), b[table].dtype) if mode == "sum" else None
    return ids, table, padding, f"mode={mode!r}", f"per_sample_weights={factors}"


def moderate(b, x):
    """Among huge scores, or over many saturated steps, the last bit decides which way a gradient goes."""
    return x if b[x].abs().max() < 9 else b.let(f"{x}.clamp(-9, 9)")


@strategy("scaled_dot_product_attention")
def attention(b, _):
    q = moderate(b, b.narrowed(rows(b, b.integer(3, 4), 64), -2, 128))
    length, masking = b[q].shape[-2], b.one_of("none", "causal", "added", "boolean")
    mask = {
        "added": lambda: b.data((length, length), b[q].dtype, grad=b.chance(3)),
        "boolean": lambda: b.integers(0, 4, (length, length)) + " > 0",
    }.get(masking, lambda: None)()
    scale = b.maybe(b.number, 0.3, 2 if masking == "causal" else -1, 1)  # PyTorch scales the causal mask, into NaN
    return q, moderate(b, b.like(q)), b.like(q), mask, f"is_causal={masking == 'causal'}", f"scale={scale}"


def sequences(b):
    return moderate(b, b.narrowed(b.narrowed(rows(b, 3, 64), 0, 32), 1, 64))


@strategy("multi_head_attention_forward")
def multihead(b, _):
    width = b[x := sequences(b)].shape[2]
    inner, outer = ((b.weight(x, count * width, width), b.maybe(b.weight, x, count * width)) for count in (3, 1))
    other, heads = b.one_of(x, moderate(b, b.like(x))), math.gcd(width, b.one_of(2, 4, 1))
    return x, other, other, width, heads, *inner, None, None, b.chance(3), 0.0, *outer, f"need_weights={b.chance(2)}"


@strategy(*[f"{name}{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("", "_cell")])
def recurrent(b, spelling):
    cell, name = spelling.endswith("_cell"), spelling.removeprefix("torch.").removesuffix("_cell")
    x, hidden, biased = rows(b, 2) if cell else sequences(b), b.one_of(32, 19), b.chance(2)
    gates, batch_first, sides = {"lstm": 4, "gru": 3}.get(name, 1) * hidden, b.chance(2), b.integer(1, 2)
    shape = (len(b[x]), hidden) if cell else (sides, b[x].shape[not batch_first], hidden)
    states = [b.data(shape, b[x].dtype, grad=b.chance(2)) for _ in range(1 + (name == "lstm"))]
    state, shapes = ", ".join(states), [(gates, b[x].shape[-1]), (gates, hidden), *[(gates,)] * 2 * biased]
    state = f"({state})" if name == "lstm" else state
    weights = [b.data(each, b[x].dtype, scale=0.1) for _ in range(1 if cell else sides) for each in shapes]
    return (
        (x, state, *weights)
        if cell
        else (x, state, f"[{', '.join(weights)}]", biased, 1, 0.0, True, sides == 2, batch_first)
    )


# ---- Norms

EPSILONS = (1e-5, 1e-3, 1)


def normable(b, rank=2):
    """PyTorch's norms lose everything to a huge offset, even in float64."""
    x = b.ranked(b.integer(rank, 4))
    return x if b[x].abs().max() < 1e5 else b.let(f"{x} / {float(b[x].abs().max().nan_to_num(1, 1)):.1e}")


def unambiguous(b, x):
    """PyTorch's batch norm has a wrong gradient where a dimension of size 1 hides that its input is channels-last."""
    hidden = is_channels_last(b[x]) and memory_format(b[x]) is torch.contiguous_format
    return b.let(f"{x}.contiguous()") if hidden else x


def sound(b, affine):
    """With a bias and no weight, PyTorch drops the bias's part in a second derivative."""
    return ["None"] * len(affine) if b.backward == "double" and affine[0] == "None" else affine


@strategy("batch_norm", "instance_norm")
def running_norm(b, spelling):
    x = unambiguous(b, normable(b, 2 if "batch" in spelling else 3))
    channels, training = b[x].shape[1], not b.chance(4)
    dtype = torch.promote_types(b[x].dtype, torch.float32) if b.chance(2) else b[x].dtype
    running = [b.data((channels,), dtype, kind, grad=False) for kind in ("normal", "positive")]
    affine = [b.maybe(b.data, (channels,), dtype, grad=not b.chance(5)) for _ in range(2)]
    running = [None, None] if training and b.chance(2) else running
    return x, *running, *sound(b, affine), training, b.number(0.1, 1, 0), b.number(*EPSILONS)


@strategy("group_norm")
def group_norm(b, _):
    channels = b[x := normable(b)].shape[1]
    groups, affine = math.gcd(channels, b.one_of(1, 2, 8)), [b.maybe(b.weight, x, channels) for _ in range(2)]
    return x, b.spelled(groups), *sound(b, affine), b.number(*EPSILONS)


@strategy("layer_norm", "rms_norm")
def layer_norm(b, spelling):
    x = normable(b)
    shape = tuple(b[x].shape[-b.one_of(1, 1, 2) :])
    shape = shape if math.prod(shape) > 1 else tuple(b[x].shape)  # one element alone has a gradient of pure rounding
    affine = [b.maybe(b.data, shape, b.dtype(x)) for _ in range(2 if "layer" in spelling else 1)]
    return x, shape, *sound(b, affine), b.number(*EPSILONS)


@strategy("local_response_norm")
def local_response_norm(b, _):
    return b.ranked(b.integer(3, 4)), b.number(2, 3, 5), b.number(1e-4, 1), b.number(0.75, 1, -1), b.number(1, 2.0)


@strategy("normalize")
def normalize(b, _):
    return (x := b.value()), b.number(2, 1, 3.0, math.inf), b.dim(x), b.number(1e-12, 1.1, 5.3)


@strategy("pairwise_distance")
def pairwise_distance(b, _):
    return (x := b.value()), b.like(x, mixes=True), b.number(2, 1, 3.0), b.number(1e-6, -1, 0), b.chance(2)


# ---- Windows


def images(b, dims):
    return b.ranked(dims + (1 if b.chance(8) else 2))


@strategy("max_pool", "avg_pool")
def pool(b, spelling):
    x = images(b, dims := dims_of(spelling))
    taps = min(b.one_of(2, 3, 1, 5, 9), *b[x].shape[-dims:])
    window = b.spelled(taps), b.number(2, 1, 3), b.spelled(b.integer(0, taps // 2))
    if "avg" in spelling:
        return x, *window, b.chance(2), b.chance(2), *[b.number(3, -2) for _ in range(dims > 1 and b.chance(3))]
    return x, *window, b.one_of(1, 1, 2), b.chance(2)


@strategy("adaptive_max_pool", "adaptive_avg_pool")
def adaptive_pool(b, spelling):
    x = images(b, dims := dims_of(spelling))
    return x, tuple(b.one_of(size, max(size // 2, 1), 1, 3, size + 1) for size in b[x].shape[-dims:])


@strategy("interpolate")
def interpolate(b, _):
    x = b.ranked((dims := b.integer(1, 3)) + 2)
    mode = b.one_of("nearest", ("linear", "bilinear", "trilinear")[dims - 1], "nearest-exact", "area")
    size = tuple(b.one_of(each + 3, max(each - 2, 1), each) for each in b[x].shape[2:])
    misread = mode == "nearest" and dims != 2 and min(b[x].shape[2:]) < 4  # by PyTorch's backward: see the manual
    target = f"size={size}" if b.chance(2) or misread else f"scale_factor={b.number(2 if dims < 3 else 1, 1.3, 0.7)}"
    return x, target, f"mode={mode!r}", f"align_corners={b.chance(2) if 'linear' in mode else None}"


@strategy("pad")
def pad(b, _):
    x, mode = images(b, dims := b.integer(1, 3)), b.one_of("constant", "constant", "reflect", "replicate", "circular")
    crops = mode != "circular" or min(b[x].shape[-dims:]) > 3  # or PyTorch wraps around memory that it never wrote
    amounts = ", ".join(b.number(1, 0, 2, -1 * crops) for _ in range(2 * dims))
    return x, f"({amounts})", repr(mode), *[b.number(*OPERANDS) for _ in range(mode == "constant")]


@strategy("pixel_shuffle", "pixel_unshuffle")
def pixel_shuffle(b, spelling):
    x = b.ranked(b.integer(3, 4))
    for dim, multiple in {-1: 2, -2: 2}.items() if "unshuffle" in spelling else [(-3, 4)]:
        x = b.narrowed(x, dim, max(b[x].shape[dim] // multiple * multiple, 1))
    return x, b.spelled(2)


# ---- Losses


def reduction(b):
    return f"reduction={b.one_of('none', 'mean', 'sum')!r}"


def loss(*kinds, before="", **options):
    """`kinds` are those of the other tensors. `before` brings the first into range."""

    def draw(b, _):
        x = b.let(f"{b.value()}.{before}") if before else b.value()
        others = [b.like(x, kind, mixes=kind is None, grad=kind != "signs") for kind in kinds]
        return x, *others, *[f"{name}={b.number(*choices)}" for name, choices in options.items()], reduction(b)

    return draw


MARGINS = (1, 0.5, 2, -1)
for _names, _strategy in {
    "mse_loss l1_loss": loss(None),
    "smooth_l1_loss": loss(None, beta=(1, 0.5, 0, 2)),
    "huber_loss": loss(None, delta=(1, 0.5, 2)),
    "binary_cross_entropy": loss("unit", before="tanh().mul(0.45).add(0.5)"),
    "binary_cross_entropy_with_logits multilabel_soft_margin_loss": loss("unit"),
    "kl_div": loss("unit"),
    "poisson_nll_loss": loss("positive", before="clamp(max=5)", eps=(1e-8, 1)),
    "gaussian_nll_loss": loss(None, "positive", eps=(1e-6, 1)),
    "soft_margin_loss": loss("signs", before="clamp(-9, 9)"),
    "hinge_embedding_loss": loss("signs", margin=MARGINS),
    "margin_ranking_loss": loss(None, "signs", margin=MARGINS),
    "triplet_margin_loss": loss("normal", "offset", before="clamp(-99, 99)", margin=(1, 0.5, 300), p=(2, 1)),
    "triplet_margin_with_distance_loss": loss("normal", "offset", before="clamp(-99, 99)", margin=(1, 300.5)),
}.items():
    strategy(*_names.split())(_strategy)


@strategy("cosine_embedding_loss")
def cosine_embedding_loss(b, _):
    x = b.ranked(2)
    return x, b.like(x), b.data(b[x].shape[:1], b[x].dtype, "signs", grad=False), b.number(0, -1, 0.5), reduction(b)


@strategy("cross_entropy", "nll_loss")
def label_loss(b, spelling):
    x = b.ranked(b.integer(2, 4))
    x = b.let(f"{x}.transpose(1, -1)") if b.chance(3) else x
    (count, classes, *space), logits = b[x].shape, spelling.endswith("entropy")
    options = [f"weight={b.maybe(b.data, (classes,), b[x].dtype, 'positive', grad=False)}", reduction(b)]
    options += [f"label_smoothing={b.number(0, 0.1, 1)}"] * logits
    if logits and b.chance(4):
        return x, b.like(x, "unit"), *options
    ignored = b.one_of(-100, -1, 0)
    return x, b.integers(-(ignored == -1), classes, (count, *space)), f"ignore_index={b.spelled(ignored)}", *options


@strategy("linear_cross_entropy")
def linear_cross_entropy(b, _):
    count, width = b[x := rows(b, 2)].shape
    return x, b.weight(x, 37, width), b.integers(0, 37, (count,)), reduction(b), f"label_smoothing={b.number(0, 0.1)}"


@strategy("multi_margin_loss", "multilabel_margin_loss")
def multi_margin_loss(b, spelling):
    count, classes = b[x := rows(b, 2, 32)].shape
    if "label" in spelling:
        return x, b.integers(-1, classes, (count, classes)), reduction(b)
    return x, b.integers(0, classes, (count,)), b.number(1, 2), b.number(*MARGINS), reduction(b)
