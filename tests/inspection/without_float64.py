"""`Monitor`, `check` and the rules on a simulated device that refuses float64, as MPS does. Run it as a program."""

import tempfile
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import torch_backprop as tb
from torch_backprop.core import devices, private

_setup_privateuseone_for_python_backend(rename="remote")  # without a name, autograd would ask CUDA for streams
DEVICE = torch.device("remote", 0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64:
            raise TypeError("this device has no float64")
        options = {"dtype": values.dtype, "device": DEVICE}
        self = cls._make_wrapper_subclass(cls, values.shape, values.stride(), values.storage_offset(), **options)
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()


def dispatch(op, args, kwargs):
    tensors = private.tensor_leaves((args, kwargs))
    remote = [isinstance(x, Remote) for x in tensors if x.dim() or isinstance(x, Remote)]
    if any(remote) and not all(remote) and op is not torch.ops.aten.copy_.default:
        raise RuntimeError(f"{op} was given tensors on two devices")
    is_remote = kwargs["device"].type != "cpu" if kwargs.get("device") else any(remote)
    given, options = private.map_tensors(lambda x: x.held, (args, kwargs), Remote)
    result = op(*given, **options | ({"device": "cpu"} if kwargs.get("device") else {}))
    return return_and_correct_aliasing(op, args, kwargs, private.map_tensors(Remote, result)) if is_remote else result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def wrong_only_there(x):
    y = x.sin()
    return y if x.is_cpu else y / 2 + y.detach() / 2


def main():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    for layer in model[::2]:
        layer.weight, layer.bias = (nn.Parameter(Remote(each.detach())) for each in (layer.weight, layer.bias))
    x = Remote(torch.randn(5, 4))

    report = tb.check(model, x)
    assert report.ok, report
    assert max(report.errors.values()) < 1e-6, report
    assert [each.cause for each in tb.check(wrong_only_there, x).findings] == ["precision"]

    with tempfile.TemporaryDirectory() as folder, tb.Monitor(model, folder, every=1) as monitor:
        for scale in (1.0, 1.0, torch.nan):
            (model(x) * scale).square().sum().backward()
    assert monitor.alerts[0].step == 2, monitor.alerts
    for scale in (1e-25, 1e25):
        got = tb.inspection.monitoring.measures.norm(Remote(torch.full((4,), scale)))
        assert abs(got.item() / (2 * scale) - 1) < 1e-6

    for estimator in (tb.rules.NodePerturbation(samples=20), tb.rules.WeightPerturbation(samples=20)):
        angles = tb.rules.angles(model, lambda: model(x).square().sum(1), estimator)
        assert max(angles.values()) < 90, angles


if __name__ == "__main__":
    states = {"generator_state": lambda _: torch.get_rng_state(), "_set_generator_state": lambda *_: None}
    with (
        mock.patch.multiple(devices, has_float64=lambda device: device.type == "cpu", **states),
        mock.patch.object(devices, "seed", lambda _, value: torch.default_generator.manual_seed(value)),
        mock.patch.object(torch.accelerator, "current_stream"),
        Factories(),
    ):
        main()
