"""Backward passes with one mistake planted in each, and the cause that `check` should name."""

import torch

LAYER_NORM = {
    "missing 1/N": "term",
    "wrong sign on the variance term": "term",
    "no variance term": "term",
    "N-1 for N": "term",
    "weight forgotten": "forgets an argument",
    "dy forgotten": "ignores dy",
    "first row for the sum": "one row",
    "mean for the sum": "constant",
    "swapped": "swapped",
    "saved tensor overwritten": "writes into a saved tensor",
    "cache on the class": "keeps state",
    "writes into dy": "writes into dy",
    "view on dy": "dy's layout",
    "eps forgotten": "eps",
}


def layer_norm(mistake=None):
    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            LayerNorm.cache = x
            centred = x - x.mean(-1, keepdim=True)
            return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            x, n = LayerNorm.cache if mistake == "cache on the class" else x, x.shape[-1]
            centred = x - x.mean(-1, keepdim=True)
            rstd = (centred.square().mean(-1, keepdim=True) + (0 if mistake == "eps forgotten" else 1e-5)).rsqrt()
            z = centred * rstd
            if mistake == "saved tensor overwritten":
                z = x.copy_(z)
            rows = dy.view(-1, n) if mistake == "view on dy" else dy.reshape(-1, n)
            products = rows * z.reshape(-1, n)
            dweight = products.mean(0) if mistake == "mean for the sum" else products.sum(0)
            dbias = rows[0].clone() if mistake == "first row for the sum" else rows.sum(0)
            dz = {"weight forgotten": dy, "dy forgotten": weight.expand_as(dy)}.get(mistake, dy * weight)
            if mistake == "writes into dy":
                dz = dy.mul_(weight)
            count = {"missing 1/N": 1, "N-1 for N": n - 1}.get(mistake, n)
            sign = {"wrong sign on the variance term": -1, "no variance term": 0}.get(mistake, 1)
            dx = rstd * (dz - dz.sum(-1, keepdim=True) / count - sign * z * (dz * z).sum(-1, keepdim=True) / count)
            return (dx, dbias, dweight) if mistake == "swapped" else (dx, dweight, dbias)

    return LayerNorm.apply


LINEAR = {
    "weight not transposed": "transposed",
    "dweight transposed": "transposed",
    "sign": "sign",
    "no dbias": "missing",
    "bias added": "ignores dy",
    "twice": "constant",
    "float32 only": "precision",
}


def linear(mistake=None):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight, bias)
            return x @ weight.T + bias

        @staticmethod
        def backward(ctx, dy):
            x, weight, bias = ctx.saved_tensors
            dx = dy @ (weight.T if mistake == "weight not transposed" else weight)
            dweight = dy.reshape(-1, len(bias)).T @ x.reshape(-1, x.shape[-1])
            if mistake == "float32 only" and x.dtype is torch.float32:
                dx = dx * 1.002
            return (
                {"sign": -dx, "bias added": dx + bias}.get(mistake, dx),
                {"dweight transposed": dweight.T, "twice": 2 * dweight}.get(mistake, dweight),
                None if mistake == "no dbias" else dy.reshape(-1, len(bias)).sum(0),
            )

    return Linear.apply


SOFTMAX = {
    "diagonal only": "term",
    "wrong dim": "term",
    "input for output": "term",
    "writes into y": "writes into a saved tensor",
}


def softmax(mistake=None):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.softmax(-1)
            ctx.save_for_backward(x if mistake == "input for output" else y)
            return y

        @staticmethod
        def backward(ctx, dy):
            (y,) = ctx.saved_tensors
            expected = (dy * y).sum(0 if mistake == "wrong dim" else -1, keepdim=True)
            if mistake == "writes into y":
                return y.data.mul_(dy - expected)
            return dy * y * (1 - y) if mistake == "diagonal only" else y * (dy - expected)

    return Softmax.apply


LEAKY = {
    "no leak": "branch",
    "mask on dy": "ignores dy",
    "zeros": "zero",
    "strides ignored": "dy's layout",
    "0/0": "not finite",
}


def leaky(mistake=None):
    class Leaky(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.where(x > 0, x, 0.1 * x)

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            if mistake == "strides ignored" and 0 not in dy.stride():
                dy = dy.as_strided(dy.shape, x.stride())
            slopes = {"no leak": x > 0, "zeros": 0, "0/0": x.relu() / x.relu()}
            right = torch.where((dy if mistake == "mask on dy" else x) > 0, dy, 0.1 * dy)
            return dy * slopes[mistake] if mistake in slopes else right

    return Leaky.apply


def planted(shape):
    """(function, its inputs, the mistake, its cause). Weights of 1, biases of 0 and identities try to hide it."""
    n = shape[-1]
    for make, mistakes, parameters in (
        (layer_norm, LAYER_NORM, lambda: (torch.ones(n), torch.zeros(n))),
        (linear, LINEAR, lambda: (torch.eye(n), torch.zeros(n))),
        (softmax, SOFTMAX, lambda: ()),
        (leaky, LEAKY, lambda: ()),
    ):
        for mistake, cause in {None: None, **mistakes}.items():
            inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0)), *parameters()
            yield make(mistake), [x.requires_grad_() for x in inputs], f"{make.__name__}: {mistake}", cause
