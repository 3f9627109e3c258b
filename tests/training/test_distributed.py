"""Two gloo ranks on loopback, and other training frameworks."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torch_backprop as tb
from tests.helpers import assert_all_near, kernels, our_nodes, python, watch_backward
from torch_backprop.core.state import state
from torch_backprop.training import Split, build_model, load, ranks
from torch_backprop.training.cli import main
from torch_backprop.training.optimization.recipes import Recipe, Settings
from torch_backprop.training.trainer import Trainer


def one_step_and_scores():
    """Neither a batch of 31 nor the splits divide evenly, and one split leaves a rank with nothing."""
    torch.manual_seed(0)
    settings = Settings("mlp", "quick", "backpropagation", False, False, 0, None, Recipe(1, 31, 0.1, 1, True))
    data, model = load("digits"), build_model("mlp", (1, 8, 8), 10)
    trainer = Trainer(model, data.train, settings, torch.device("cpu"))
    ranks.add_up([figures := trainer.fill_gradients()])
    scores = [trainer.evaluate(Split(*(each[:count] for each in data.test))).scores for count in (101, 1)]
    return [figures, *(each.grad for each in model.parameters()), *scores]


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(3)])


def check_fsdp(convert_first):
    want, x = blocks(), torch.randn(64, 16)
    model = tb.convert(blocks()) if convert_first else blocks()
    for module in (*model, model):
        fully_shard(module)
    tb.convert(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (want, model)]
    for _ in range(2):
        want(x).square().mean().backward()
        with state.changed("audit", []) as entries:
            ran = watch_backward(y := model(ranks.share(x)))
        assert any(entry().plan for entry in entries if entry())
        y.square().mean().backward()
        assert ran.count("LinearFunction") == 3
        assert_all_near([each.grad.full_tensor() for each in model.parameters()], [p.grad for p in want.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    y = tb.revert(model)(x)
    assert not our_nodes(y)
    assert_all_near([y], [want(x)])


def check_ddp(convert_first):
    want, x = blocks(), torch.randn(64, 16)
    wrap = nn.parallel.DistributedDataParallel
    model = wrap(tb.convert(blocks())) if convert_first else tb.convert(wrap(blocks()))
    want(x).square().mean().backward()
    for count in (3, 0):
        ran = watch_backward(y := model(ranks.share(x)))
        y.square().mean().backward()
        assert ran.count("LinearFunction") == count
        assert_all_near(*([each.grad for each in side.parameters()] for side in (model, want)))
        tb.revert(model).zero_grad()


def as_a_rank():
    """All in one launch, because starting two processes is most of the cost."""
    alone = one_step_and_scores()
    with ranks.joined(torch.device("cpu")):
        assert dist.get_world_size() == 2
        assert_all_near(one_step_and_scores(), alone)
        with kernels("always"):
            for convert_first in (True, False):
                check_fsdp(convert_first)
                check_ddp(convert_first)
        main(["train", "--model", "cnn", "--epochs", "2", "--device", "cpu"])
        main(["train", "--rule", "node-perturbation", "--epochs", "1", "--device", "cpu"])
        main(["train", "--resume", "runs/digits-1", "--device", "cpu"])
        with pytest.raises(SystemExit, match="already holds a run"):
            main(["train", "--out", "runs/digits-1", "--device", "cpu"])


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks_match_one_process_and_write_one_run(tmp_path):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = python(*launcher.split(), "--local-addr", "127.0.0.1", __file__, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert result.stdout.count("test accuracy") == 3
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["digits-1", "digits-node-perturbation-1"]
    run = tmp_path / "runs" / "digits-1"
    assert len(list(run.glob("events.*"))) == 1
    found, model = json.loads(Path(run, "metrics.json").read_text()), build_model("cnn", (1, 8, 8), 10, stock=True)
    model.eval().load_state_dict(torch.load(run / "weights.pt"))
    images, labels = load("digits").test
    scores = model((images - found["input"]["mean"][0]) / found["input"]["std"][0])
    assert found["settings"]["ranks"] == 2
    assert found["test_accuracy"] == (scores.argmax(1) == labels).sum().item() / len(labels) > 0.9
    assert found["test_loss"] == pytest.approx(nn.functional.cross_entropy(scores, labels).item(), rel=1e-5)


if __name__ == "__main__":
    as_a_rank()
