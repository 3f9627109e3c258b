"""The peak memory of each op, at ordinary and extreme options, over PyTorch's. None may need more than twice as much.

A peak covers both passes, and includes the inputs. It is measured in a process whose memory is capped.
"""

import argparse
import gc
import json
import resource
import sys
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

import torch_backprop as tb
from benchmarks.gauge import MIB, Gauge, from_a_child
from benchmarks.timing import print_header, print_row

CAP, MOST = 6 << 30, 2.0
ACTIVATIONS = (
    "relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardsigmoid hardswish hardshrink softshrink "
    "tanhshrink softplus softsign logsigmoid sigmoid tanh dropout normalize glu"
)
PAIRED = "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss hinge_embedding_loss poisson_nll_loss kl_div"

# Each is a call, in which `x(*shape)` is a tensor that needs a gradient, and `ids(n, *shape)` holds integers below n.
CALLS = [
    *[f"F.{name}(x(2048, 1024))" for name in ACTIVATIONS.split()],
    *[f"F.{name}(x(2048, 1024), x(2048, 1024).detach())" for name in PAIRED.split()],
    "F.gelu(x(2048, 1024), approximate='tanh')",
    "F.rrelu(x(2048, 1024), training=True)",
    "F.threshold(x(2048, 1024), 0.5, 0.0)",
    "F.prelu(x(2, 1 << 20), x(1 << 20))",
    "F.dropout1d(x(2048, 1024, 1))",
    *[
        f"F.{name}(x{shape}, {dim})"
        for name in ("softmax", "log_softmax")
        for shape, dim in (((1 << 21,), 0), ((1 << 20, 2), 0), ((1 << 20, 2), 1))
    ],
    "F.normalize(x(2048, 1024), 3.0)",
    "F.pairwise_distance(x(2048, 1024), x(2048, 1024), 3.0)",
    "F.pairwise_distance(x(128, 1, 128), x(1, 128, 128))",
    "F.local_response_norm(x(8, 256, 32, 32), 101)",
    "F.batch_norm(x(2, 1 << 20), None, None, x(1 << 20), x(1 << 20), True)",
    "F.batch_norm(x(1 << 21, 1), None, None, x(1), x(1), True)",
    "F.batch_norm(x(32, 64, 32, 32), None, None, x(64), x(64), True)",
    "F.instance_norm(x(1024, 1024, 2), None, None, x(1024), x(1024))",
    "F.group_norm(x(1024, 1024, 2), 1, x(1024), x(1024))",
    "F.group_norm(x(1024, 2048), 4, x(2048), x(2048))",
    "F.layer_norm(x(2, 1 << 20), (1 << 20,), x(1 << 20), x(1 << 20))",
    "F.layer_norm(x(1 << 20, 2), (2,), x(2), x(2))",
    "F.rms_norm(x(2048, 1024), (1024,), x(1024))",
    *[
        f"F.{kind}_pool{call}"
        for kind in ("max", "avg")
        for call in (
            "2d(x(1, 1, 1024, 1024), 15, 1, 7)",
            "2d(x(1, 8, 512, 512), 9, 1, 4)",
            "2d(x(1, 8, 512, 512), 2)",
            "2d(x(2, 1, 1024, 1024), 1024)",
            "1d(x(1, 1, 1 << 20), 101, 1, 50)",
            "1d(x(1, 16, 1 << 17), 101, 1, 50)",
            "3d(x(1, 1, 96, 96, 96), 5, 1, 2)",
        )
    ],
    "F.max_pool2d(x(1, 1, 1024, 1024), 9, 1, 4, 7, return_indices=True)[0]",
    *[
        f"F.adaptive_{kind}_pool{call}"
        for kind in ("max", "avg")
        for call in (
            "2d(x(1, 2, 1024, 1024), 3)",
            "2d(x(1, 8, 3, 3), 512)",
            "1d(x(1, 1, 1 << 21), 1)",
            "1d(x(1, 8, 1 << 18), 7)",
        )
    ],
    "F.interpolate(x(1, 8, 4, 4), scale_factor=128, mode='bilinear')",
    "F.interpolate(x(1, 1, 4), scale_factor=1 << 19, mode='linear')",
    "F.interpolate(x(1, 8, 4), scale_factor=1 << 16, mode='linear')",
    "F.interpolate(x(1, 1, 2, 4096), (4096, 512), mode='bilinear')",
    "F.interpolate(x(1, 1, 4096, 512), (2, 4096), mode='nearest')",
    "F.interpolate(x(1, 2, 1024, 1024), 2, mode='bilinear')",
    "F.interpolate(x(1, 8, 32, 32, 32), scale_factor=2, mode='trilinear')",
    *[
        f"F.pad(x{shape}, {amounts}, {mode!r})"
        for mode in ("constant", "replicate")
        for shape, amounts in (((1, 8, 4, 4), (256,) * 4), ((1, 1, 1 << 21), (1, 1)))
    ],
    *[f"F.pad(x(1, 3, 512, 512), (256,) * 4, {mode!r})" for mode in ("reflect", "circular")],
    "F.pixel_shuffle(x(1, 1 << 20, 1, 2), 1024)",
    "F.pixel_unshuffle(x(1, 2, 1024, 1024), 1024)",
    "F.linear(x(1 << 21, 1), x(1, 1), x(1))",
    "F.linear(x(1, 1 << 20), x(2, 1 << 20))",
    "F.bilinear(x(4096, 256), x(4096, 256), x(1, 256, 256))",
    "F.bilinear(x(4, 1024), x(4, 1024), x(2, 1024, 1024))",
    "matmul(x(64, 1, 128, 128), x(1, 4, 128, 128))",
    "matmul(x(1024, 1024), x(32, 1024, 4))",
    "matmul(x(32, 4, 1024), x(1, 1024, 1024))",
    "F.conv2d(x(1, 1, 512, 512), x(1, 1, 21, 21), padding=10)",
    "F.conv2d(x(1, 8, 512, 512), x(8, 8, 3, 3), padding=1)",
    "F.conv2d(x(2, 8, 512, 512), x(8, 8, 3, 3), padding=1, stride=2)",
    "F.conv2d(x(2, 512, 6, 6), x(512, 512, 3, 3), padding=1)",
    "F.conv2d(x(64, 512, 8, 8), x(512, 512, 5, 5), padding=2)",
    "F.conv2d(x(1, 2, 1024, 1024), x(2, 1, 3, 3), padding=1, groups=2)",
    "F.conv2d(x(1, 64, 128, 128), x(64, 1, 3, 3), padding=999, dilation=999, groups=64)",
    "F.conv2d(x(1, 16, 256, 256), x(16, 16, 3, 3), padding=999, dilation=999)",
    "F.conv2d(x(1, 3, 1024, 1024), x(8, 3, 256, 256), stride=256)",
    "F.conv1d(x(1, 1, 1 << 20), x(64, 1, 4096), stride=1024)",
    "F.conv1d(x(1, 2, 1 << 20), x(2, 1, 5), groups=2)",
    "F.conv3d(x(1, 2, 64, 64, 64), x(2, 2, 3, 3, 3), padding=1)",
    "F.conv_transpose2d(x(1, 8, 8, 8), x(8, 8, 64, 64), stride=64)",
    "F.conv_transpose2d(x(1, 2, 32, 32), x(2, 1, 64, 64), stride=32, groups=2)",
    "F.conv_transpose1d(x(1, 64, 1024), x(64, 1, 4096), stride=1024)",
    "F.embedding(ids(4, 1 << 16), x(4, 32), padding_idx=0, scale_grad_by_freq=True)",
    "F.embedding(ids(4, 4), x(1 << 16, 32))",
    *[f"F.embedding_bag(ids(4096, 4, 1 << 14), x(4096, 256), mode={mode!r})" for mode in ("sum", "mean", "max")],
    "F.embedding_bag(ids(4096, 4, 1 << 14), x(4096, 256), mode='sum', per_sample_weights=x(4, 1 << 14))",
    "F.scaled_dot_product_attention(x(1, 1, 4096, 64), x(1, 1, 4096, 64), x(1, 1, 4096, 64), is_causal=True)",
    "F.scaled_dot_product_attention(x(1, 2, 1, 16), x(1, 2, 1 << 16, 16), x(1, 2, 1 << 16, 16))",
    "F.scaled_dot_product_attention(x(1, 32, 8, 64), x(1, 1, 1 << 14, 64), x(1, 1, 1 << 14, 64), enable_gqa=True)",
    "F.scaled_dot_product_attention(*[x(1, 1, 4096, 64) for _ in 'qkv'], ids(2, 4096, 1) > 0)",
    "F.scaled_dot_product_attention(*[x(1, 4, 1024, 16) for _ in 'qkv'], x(1024, 1024))",
    "nn.MultiheadAttention(64, 8, dtype=dtype)(*[x(512, 1, 64)] * 3)[0]",
    "nn.LSTM(4, 4, dtype=dtype)(x(64, 2048, 4))[0]",
    "nn.LSTM(4, 768, dtype=dtype)(x(32, 2, 4))[0]",
    "nn.GRU(4, 64, 3, bidirectional=True, dtype=dtype)(x(64, 64, 4))[0]",
    "nn.RNNCell(4, 64, dtype=dtype)(x(1 << 15, 4))",
    "F.cross_entropy(x(2, 1 << 20), ids(9, 2), label_smoothing=0.1)",
    "F.cross_entropy(x(1, 1 << 20, 2), ids(9, 1, 2))",
    "F.cross_entropy(x(1 << 20, 2), ids(2, 1 << 20))",
    "F.cross_entropy(x(2048, 1024), x(2048, 1024).detach())",
    "F.nll_loss(x(1 << 20, 2), ids(2, 1 << 20))",
    "F.binary_cross_entropy(x(2048, 1024), x(2048, 1024).detach())",
    "F.binary_cross_entropy_with_logits(x(2048, 1024), x(2048, 1024).detach())",
    "F.multilabel_soft_margin_loss(x(2048, 1024), x(2048, 1024).detach())",
    "F.gaussian_nll_loss(x(2048, 1024), x(2048, 1024).detach(), x(2048))",
    "F.margin_ranking_loss(x(1 << 21), x(1 << 21), x(1 << 21).detach())",
    "F.cosine_embedding_loss(x(2048, 1024), x(2048, 1024), ids(2, 2048))",
    "F.triplet_margin_loss(x(2048, 512), x(2048, 512), x(2048, 512), swap=True)",
    "F.multi_margin_loss(x(2048, 1024), ids(9, 2048), p=2)",
    "F.multilabel_margin_loss(x(64, 1 << 14), ids(9, 64, 1 << 14) - 1)",
]


def peak(call: str, ours: bool, dtype: torch.dtype) -> int:
    nn = tb.nn if ours else torch.nn
    leaves: list[Tensor] = []
    names = {"F": nn.functional, "nn": nn, "dtype": dtype, "ids": lambda count, *shape: torch.randint(count, shape)}
    names |= {"matmul": tb.nn.functional.matmul if ours else torch.matmul}
    names |= {"x": lambda *shape: leaves.append(torch.rand(shape, dtype=dtype).requires_grad_()) or leaves[-1]}
    for _ in range(2):  # the first compiles, or loads a library
        leaves.clear()
        y = None
        gauge = Gauge("cpu")
        y = eval(call, names)
        y.backward(torch.ones_like(y))
    return gauge.peak()


def measured(calls: list[str], dtype: torch.dtype) -> Iterator[tuple[str, int, int]]:
    for call in calls:
        try:
            stock = peak(call, False, dtype)
        except RuntimeError:  # PyTorch lacks this dtype, or needs more than the cap
            continue
        try:
            yield call, stock, peak(call, True, dtype)
        except RuntimeError as error:
            if "allocate" not in str(error):
                raise
            yield call, stock, CAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="only the calls that contain one of these")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float64"])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        warnings.simplefilter("ignore")
        gc.freeze()  # each gauge collects, which would take longer than the calls
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
        calls = [call for call in CALLS if any(word in call for word in options.words)]
        print(json.dumps(list(measured(calls, getattr(torch, options.child)))))
        return
    rows = [
        (ours / stock, call, dtype, stock, ours)
        for dtype in options.dtypes
        for call, stock, ours in from_a_child(__spec__.name, *options.words, "--child", dtype)
    ]
    rows.sort(reverse=True)
    over = sum(row[0] > MOST for row in rows)
    print_header("cpu", "Call", "dtype", "PyTorch, MiB", "Ours, MiB", "Ratio")
    for ratio, call, dtype, stock, ours in rows[: over + 10]:
        print_row([f"`{call}`", dtype, f"{stock / MIB:.0f}", f"{ours / MIB:.0f}", f"{ratio:.2f}"])
    print(f"\n{over} of {len(rows)} need more than {MOST:g} times PyTorch's peak")
    sys.exit(over > 0)


if __name__ == "__main__":
    main()
