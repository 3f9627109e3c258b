"""Whole programs: routed calls, among PyTorch's other ops, layers, views, edits and hooks."""

import contextlib
import math
import re

import torch
from hypothesis import strategies as st

from tests.fuzzing import operations
from tests.fuzzing.builder import Builder, Ended, Program, variables
from tests.fuzzing.operations import SPELLINGS, call, family
from tests.fuzzing.vocabulary import KINDS, LAYOUTS
from torch_backprop.inspection.isolation import tensors_in

# Kernels and replay run from 65,536 elements. Buffers are recycled from 4 MiB, and replays fused from 8 MiB.
SHAPES = ((4, 32, 24, 24), (8, 16, 23, 23), (2, 48, 27, 26), (32, 8, 16, 16), (16, 64, 8, 8), (3, 20, 33, 35))
SMALL, LARGE = (2, 8, 8, 9), (16, 32, 64, 64)
# Only the second lets a gradient pass between nodes uncomputed.
BACKWARDS = ("once", "unwatched", "unwatched", "accumulate", "twice", "partial", "double", "save_on_cpu")

FUNCTIONS = sorted({family(each) for each in SPELLINGS})


def spelling(b, *families):
    name = b.one_of(*families)
    choices = [each for each in SPELLINGS if family(each) == name]
    direct = [each for each in choices if not each.startswith("torch.Tensor.")]
    return b.one_of(*(direct if b.interface == "twins" else choices))


def anything(b):
    return call(b, spelling(b, *FUNCTIONS))


def arithmetic(b):
    return call(b, spelling(b, "mul", "add"))


def norm(b):
    """What most recipes start from."""
    return call(b, spelling(b, "layer_norm", "batch_norm", "group_norm", "gelu", "silu"))


def cheap(b):
    return call(b, spelling(b, "relu", "tanh", "sigmoid", "leaky_relu", "silu", "dropout", "cat", "pad", "softmax"))


def saver(b):
    """Saves its input, or a recipe for it."""
    if b.chance(3):
        return b.let(f"{b.value()}.{b.one_of('square()', 'sin()', 'abs()')}")
    return call(b, b.one_of("torch.nn.functional.linear", "torch.nn.functional.conv2d"))


def view(b):
    x = b.ranked(4) if b.chance(2) else b.value()
    last = max(b[x].dim() - 1, 0)
    choices = [f"{x}.transpose(0, -1)", f"{x}.transpose({min(last, 1)}, -1)", f"{x}.unsqueeze(0)", f"{x}.flatten()"]
    if b[x].dim() > 1 and min(b[x].shape[:2]) > 1:
        choices += f"{x}[1:]", f"{x}[:, 1:]", f"{x}[..., ::2]", f"{x}[:1].expand_as({x})", f"{x}.chunk(2, 1)[1]"
    return b.let(b.one_of(*choices))


def other(b):
    x = b.value()
    dtype = b.one_of(torch.float32, torch.bfloat16, torch.float64, torch.float32, torch.float16)
    mean = f"{x}.mean(-1, keepdim=True)"
    choices = f"cast({x}, {dtype})", f"cast({x}, {dtype})", f"{x} - {mean}", f"-{x}", f"{x}.contiguous()", f"{x} / 3"
    return b.let(b.one_of(*choices, f"{x}.detach() + {x}"))


def layer(b):
    kind = b.one_of("conv", "norm", "attention", "encoder", "recurrent")
    if kind in ("conv", "norm"):
        x = b.narrowed(b.ranked(4) if kind == "conv" else operations.normable(b, 4), 1, 64)
        channels = b[x := operations.unambiguous(b, x)].shape[1]
        mode, momentum = b.one_of("zeros", "reflect", "circular"), b.one_of(0.1, None)
        module = f"Conv2d({channels}, {channels}, 3, padding=1, padding_mode={mode!r})"
        module = module if kind == "conv" else f"BatchNorm2d({channels}, momentum={momentum})"
    else:
        width, options = b[x := operations.sequences(b)].shape[2], f"batch_first={b.chance(2)}"
        kind = "attention" if kind == "encoder" and width < 3 else kind  # its norms would pass on nothing but rounding
        heads, first = math.gcd(width, 4), f"norm_first={b.chance(2)}"
        module = {
            "attention": f"MultiheadAttention({width}, {heads}, {options})",
            "encoder": f"TransformerEncoderLayer({width}, {heads}, 48, 0.0, 'gelu', {options}, {first})",
            "recurrent": f"{b.one_of('LSTM', 'GRU', 'RNN')}({width}, {width}, {b.integer(1, 2)}, {options})",
        }[kind]
    how, mode = b.one_of("convert", "twin", "convert", "exclude"), ".eval()" * b.chance(4)
    name = b.prepare(f"layer({b.seed()}, nn.{module}{mode}, {b[x].dtype}, {how!r})")
    arguments = ", ".join([x] * (3 if kind == "attention" else 1))
    if b.chance(6):  # PyTorch refuses an edit to a view that was made without gradients
        return b.let(f"torch.no_grad()({name})({arguments}){'[0]' * (kind in ('attention', 'recurrent'))}.clone()")
    return b.let(f"{name}({arguments})")


def checkpointed(b):
    x = b.value()
    body = b.one_of("F.gelu(h) * h", "F.relu(h * -2) + h", "h.softmax(-1)")
    return b.let(f"checkpoint(lambda h: {body}, {x}, use_reentrant=False)")


def _storage(b, name):
    return next(tensors_in(b[name])).untyped_storage()


def _kept_by_stock_alone(b):
    """What PyTorch's backward reads and ours does not: some outputs, inputs that we copy, and the inputs of ops for
    which it also saves intermediates. See the manual.
    """
    pattern = r"[.sc]elu(_\(|.*inplace)|rrelu|attention|lstm|gru|rnn|distance|w\d+\)?\(v"
    outputs = [variables(line)[0] for line in b.forward if re.search(pattern, line)]
    read = [name for line in b.forward for name in variables(line)[1:] if torch.is_tensor(b[name])]
    mixes = r"softsign|logsigmoid|rms_norm|response_norm|normalize|poisson|multilabel_soft|cosine|gru|linear_cross"
    mixed = [name for line in b.forward if re.search(mixes, line) for name in variables(line)[1:]]
    copied = [name for name in read if not b[name].is_contiguous()]
    return [_storage(b, name) for name in (*outputs, *mixed, *copied)]


def target(b):
    """Without `convert` nothing announces an edit, so there it must come before any op has saved the tensor.

    So it must under saved-tensor hooks, and for second derivatives, which recompute what PyTorch's take from forward.
    """
    made = [name for name in b.values if name.startswith("v") and _storage(b, name) not in _kept_by_stock_alone(b)]
    if b.interface == "convert" and b.backward not in ("double", "save_on_cpu") and made and b.chance(2):
        return b.one_of(*reversed(made))
    return b.let(b.routed("torch.add", b.value(), 1))


def edit(b):
    x = target(b)
    part = "[:1]" if b[x].dim() else "[...]"
    tracked = f"{x}.sub_(0.25)", f"{x}{part} = 2", f"{x}{part}.neg_()", f"{x} += {b.like(x)}", f"{x}.clamp_(min=-1)"
    tracked += f"{x}.detach().mul_(2)", f"torch.neg({x}.detach(), out={x}.detach())"
    hidden = (
        f"{x}.data.mul_(-1.5)",
        f"{x}.data{part} = 0",
        f"{x}.data = {x}.data + 1",
        f"torch.from_dlpack({x}.detach()).add_(1)",
    )
    if b[x].dtype is not torch.bfloat16:
        hidden += (f"{x}.detach().numpy(){part} += 1",)
    statement = b.one_of(*tracked, *hidden)
    b.do(f"alone(lambda: {statement})" if statement.endswith(")") and b.chance(4) else statement)
    return x


def residual_in_place(b):
    """PyTorch's Linear saves a copy of an input like this."""
    x = b.ranked(3, b.writable())
    width = b[x := b.narrowed(x, 2, 256)].shape[2]
    y = b.let(b.routed("F.linear", f"{x}.transpose(0, 1)", b.data((width, width), b[x].dtype, scale=0.1)))
    b.do(f"{x} += {y}.transpose(0, 1)")
    return x


def swapped(b):
    """As quantisers do: other values for the forward pass, and the real ones back for the backward pass."""
    x = b.narrowed(b.ranked(rank := b.integer(2, 4), b.writable()), 1 if rank == 4 else -1, 64)
    weight = b.weight(x, *((b[x].shape[1],) * 2 + (3, 3) if rank == 4 else (b[x].shape[-1],) * 2))
    which = b.one_of(x, weight)
    b.do(f"real, {which}.data = {which}.data, {which}.data.sign()")
    y = b.let(b.routed("F.conv2d", x, weight, None, 1, 1) if rank == 4 else b.routed("F.linear", x, weight))
    b.do(f"{which}.data = real")
    return y


def hook(b):
    x = b.value()
    # A second derivative meets the hooks of whichever tensors an op saved, and ours save others than PyTorch's.
    # Some of PyTorch's ops return a view, which loses its hooks to an edit in place.
    aliases = [name for name in b.values if b[name] is b[x]]  # an op in place returns its input
    made_by = next((line for line in b.forward if variables(line)[0] in aliases), "")
    hidden_view = b[x]._base is not None and re.search(r"F\.|matmul|\[0\]", made_by)
    factor = 1 if b.backward == "double" else -2
    method = b.one_of(f"register_hook(lambda dy: dy if dy is None else {factor} * dy)", "retain_grad()")
    method = "register_hook(lambda dy: dy)" if hidden_view else method
    b.do(f"({x}.grad_fn or {x}.requires_grad) and {x}.{method}")  # PyTorch crashes on a view whose grad_fn is stale
    return x


def replayed(b):
    """A recipe a few ops long, and an op that saves it."""
    for step in (norm, *[b.one_of(cheap, arithmetic, arithmetic, edit) for _ in range(b.integer(0, 2))]):
        if not 0 < b[result := step(b)].numel() <= 4 * b[b.values[0]].numel() + 2**18:
            return result
        b.values.append(result)
    return saver(b)


def promoted(b):
    """A recipe whose result is wider than its input, as where a half-precision branch meets a float32 one."""
    b.values.append(b.let(f"cast({b.value()}, {b.one_of(torch.bfloat16, torch.float16, torch.float32)})"))
    x = norm(b)
    wide = b.data(b[x].shape[-1:], torch.float64 if b[x].dtype is torch.float32 else torch.float32, grad=b.chance(2))
    b.values.append(b.let(b.routed(b.one_of("torch.add", "torch.mul"), *b.one_of((x, wide), (x, wide), (wide, x)))))
    return saver(b)


def fused(b):
    """Layers whose backward passes share a kernel, perhaps with a hook or a second use between them."""
    for step in (norm, *[b.one_of(cheap, hook, arithmetic, cheap, gated) for _ in range(b.integer(1, 3))]):
        if not 0 < b[result := step(b)].numel() <= 4 * b[b.values[0]].numel() + 2**18:
            return result
        b.values.append(result)
    return saver(b)


def gated(b):
    x = b.value()
    return b.let(b.routed("torch.mul", x, f"{x}.mean(-1, keepdim=True).cos()"))


def padded(b):
    """Only some rows of a layer's output have a gradient."""
    name = b.one_of("linear", "linear", "scaled_dot_product_attention", "layer_norm", "matmul")
    x = call(b, spelling(b, name))
    if b[x].dim() < 2:
        return x
    rows = b[x].shape[-2]
    mask = b.integers(0, b.integer(2, 5), (*b[x].shape[:-1], 1))
    return b.let(b.one_of(f"{x} * ({mask} == 0)", f"{x}[..., :{rows // 2 + 1}, :]", f"{x}[..., {rows // 2}, :]"))


STEPS = (
    *(fused, fused, padded),
    *(replayed, replayed, replayed, promoted),
    *(anything, arithmetic, norm, saver, cheap, anything, arithmetic, anything, view, other, edit, anything, saver),
    *(layer, hook, norm, cheap, anything, arithmetic, edit, checkpointed, residual_in_place, swapped),
)


def _step(b, step, most):
    b.prefix = f"with autocast({b.autocast}): " if b.autocast and not b.chance(4) else ""
    result = step(b)
    b.prefix = ""
    if not torch.is_tensor(b[result]):
        result = b.let(f"{result}[0]")
    if b[result].numel() > most:
        result = b.let(f"{result}.flatten()[:{most}]")
    if b[result].is_floating_point() and b[result].numel():
        b.values.append(result)


def programs():
    """The choices are one string. Given them one by one, Hypothesis spends most examples on variants of a few."""
    return st.binary(min_size=256, max_size=256).map(written)


@torch.no_grad()
def written(tape):
    b = Builder(tape)
    b.autocast, b.backward = b.one_of(*[None] * 7, torch.bfloat16), b.one_of(*BACKWARDS)
    shape = LARGE if b.chance(128) else SMALL if b.chance(12) else b.one_of(*SHAPES)
    dtype = b.one_of(*[torch.float32] * 6, torch.bfloat16, torch.float64)
    kind, layout = b.one_of("normal", *list(KINDS)[:6]), b.one_of("plain", *LAYOUTS)
    b.values.append(b.data(shape, dtype, kind, layout, not b.chance(8)))
    with contextlib.suppress(Ended):
        if not b.chance(4):  # as a model's first layer would, this makes a tensor that the caller does not hold
            b.values.append(b.let(f"{b.values[0]}.neg()"))
        for _ in range(b.integer(2, 6)):
            _step(b, b.one_of(*STEPS), 4 * math.prod(shape))
            if b[b.values[-1]].numel() < math.prod(shape) // 64:  # such as a loss: go on from something larger
                b.values.insert(0, b.values.pop())
    made = [name for name in b.values if name.startswith("v")]
    unread = [name for name in made if not any(name in variables(line)[1:] for line in b.forward)]
    outputs = dict.fromkeys([*made[-1:], *unread, *([b.one_of(*made)] if made and b.chance(4) else [])])
    return Program(tuple(b.setup), tuple(b.forward), tuple(outputs), b.interface, b.backward, b.chance(6))
