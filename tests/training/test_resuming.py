"""Whatever stops a run, nothing is lost."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm.auto import tqdm

import torch_backprop as tb
from tests.helpers import ROOT
from torch_backprop.training import TrainingError, load, loop, predict, runs, train
from torch_backprop.training.cli import main
from torch_backprop.training.trainer import Trainer

pytestmark = [
    pytest.mark.usefixtures("in_scratch_folder", "without_pictures", "one_thread"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
posix = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")

# Each has state of its own: dropout and running statistics, feedback drawn in the first step, Muon, and noise.
OPTIONS = ["--model cnn", "--rule direct-feedback-alignment", "--rule node-perturbation --folds 2"]


@pytest.fixture
def one_thread():
    """A forked child cannot use its parent's threads, and the bits depend on their number."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def command(options, out):
    return ["train", "--epochs", "3", "--device", "cpu", *options.split(), "--out", out]


def assert_same_result(one, other):
    weights = sorted(path.relative_to(one) for path in Path(one).rglob("weights.pt"))
    assert weights
    for path in weights:
        torch.testing.assert_close(torch.load(one / path), torch.load(other / path), rtol=0, atol=0)
        found = [
            json.loads((run / path.with_name("metrics.json")).read_text()) | {"seconds": 0} for run in (one, other)
        ]
        assert found[0] == found[1]


def in_a_child(function):
    def target():
        tqdm.set_lock(threading.RLock())  # the parent's is shared, and a child may be killed while it holds it
        function()

    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    child.join(100)
    return child.exitcode


def before_step(monkeypatch, step, action):
    take_step = Trainer.take_step

    def changed(trainer):
        if trainer.step == step:
            action(trainer)
        return take_step(trainer)

    monkeypatch.setattr(Trainer, "take_step", changed)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@posix
@pytest.mark.parametrize("options", OPTIONS)
def test_a_run_that_is_killed_at_random_moments_ends_with_the_same_bits(options, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop, "LOG_EVERY", 7)
    main(command(options, "whole"))
    moments, kills = random.Random(options), 0

    def attempt(while_saving, number, delay):
        calls, owner, name = [], *((os, "fsync") if while_saving else (Trainer, "take_step"))
        original = getattr(owner, name)

        def counted(first):
            calls.append(None)
            if len(calls) == number and while_saving:
                os.ftruncate(first, os.fstat(first).st_size // 2)
                die()
            if len(calls) == number:
                threading.Timer(delay, die).start()
            return original(first)

        setattr(owner, name, counted)
        main([*command(options, "broken"), "--resume"])

    while not Path("broken/metrics.json").exists():
        plan = kills % 2 == 0, moments.randint(1, 3 if kills % 2 == 0 else 25), moments.uniform(0, 0.02)
        assert in_a_child(lambda plan=plan: attempt(*plan)) in (0, -signal.SIGKILL)
        kills += 1
    assert kills > 3
    assert_same_result("whole", "broken")
    assert not list(Path("broken").rglob("*.partial"))


@posix
def test_ctrl_c_saves_the_step_and_says_how_to_go_on(monkeypatch, capsys):
    for name, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():  # colour images are trained with Muon
        os.makedirs(f"data/colours/{name}")
        for number in range(20):
            Image.new("RGB", (6, 6), colour).point(lambda value, n=number: value + n).save(
                f"data/colours/{name}/{number}.png"
            )
    main(command("colours --lr 0.003", "whole"))
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.default_int_handler)  # a test worker may ignore it
    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(SystemExit, match="130"):
            main(command("colours --lr 0.003", "runs/broken"))
    assert capsys.readouterr().err.endswith("torch-backprop train --resume runs/broken\n")
    assert torch.load("runs/broken/checkpoint.pt", weights_only=True)["step"] == 4
    assert len(list(predict("runs/broken", ["data/colours"]))) == 40

    for arguments, cause in (["--epochs", "4"], "begun with epochs 3, not 4"), (["digits"], "images or classes differ"):
        with pytest.raises(SystemExit, match=cause):
            main(["train", *arguments, "--resume", "runs/broken"])
    main(["train", "--device", "cpu", "--resume"])
    assert_same_result("whole", "runs/broken")
    assert [each.step for each in EventAccumulator("runs/broken").Reload().Scalars("loss/validation")] == [3, 6, 9]


@pytest.mark.parametrize("rule", ["backpropagation", "weight-perturbation"])
def test_a_nan_stops_the_run_names_the_layer_and_keeps_the_last_good_checkpoint(rule, monkeypatch):
    before_step(monkeypatch, 31, lambda trainer: trainer.model[3].weight.detach()[0, 0].fill_(torch.nan))
    layer = "3" if rule == "backpropagation" else r"\d"  # with no monitor, it has spread before anyone looks
    with pytest.raises(
        SystemExit, match=rf"NaN first appeared in the forward pass of {layer} \(Linear\).* keeps step 26"
    ):
        main(command(f"--rule {rule}", "run"))
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    assert (saved["format"], saved["step"]) == (1, 26)
    assert all(each.isfinite().all() for each in saved["model"].values())


@posix
@pytest.mark.parametrize("room", [1_000, 200_000, 400_000], ids=["at once", "for a checkpoint", "for the curves"])
def test_a_full_disk_gives_one_line_and_spoils_no_checkpoint(room, monkeypatch):
    def cramped():
        import resource

        sys.stderr, lines = open(os.devnull, "w"), []  # noqa: SIM115
        threading.__excepthook__ = lines.append
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(SystemExit, match=r"^torch-backprop: error: .*File too large$"):
            main(["train", "--out", "run"])
        assert not lines

    assert in_a_child(cramped) == 0
    assert not list(Path("run").glob("*.partial"))
    assert room == 1_000 or runs.load_checkpoints(Path("run"))
    main(["train", "--out", "run", "--resume"])
    assert runs.load_metrics(Path("run"))["test_accuracy"] > 0.95


def test_a_checkpoint_that_cannot_be_used_is_left_alone():
    train(tb.nn.Sequential(tb.nn.Flatten(), tb.nn.Linear(64, 10)), load("digits"), "run", epochs=1)
    with pytest.raises(SystemExit, match="call train again"):
        main(["train", "--resume", "run"])
    with pytest.raises(TrainingError, match="of another model"):
        train(tb.nn.Sequential(tb.nn.Linear(8, 10)), load("digits"), "run", epochs=1, resume=True)
    torch.save({"format": 2}, "run/checkpoint.pt")
    with pytest.raises(SystemExit, match="has format 2"):
        main(["train", "--resume", "run"])
    Path("run/checkpoint.pt").write_text("not one")
    with pytest.raises(SystemExit, match="damaged"):
        main(["train", "--resume", "--out", "run"])
    assert Path("run/checkpoint.pt").read_text() == "not one"


def test_a_checkpoint_of_format_1_still_resumes():
    """The file is of `train digits --model linear --epochs 3`, stopped at step 31. It is never to be written again."""
    os.mkdir("stored")
    shutil.copy(ROOT / "tests" / "checkpoints" / "format-1.pt", "stored/checkpoint.pt")
    main(["train", "--resume", "stored"])
    main(command("--model linear", "whole"))
    stored, whole = (runs.load_metrics(Path(name)) for name in ("stored", "whole"))
    assert [each["epoch"] for each in stored["history"]] == [1, 2, 3]
    assert stored["test_loss"] == pytest.approx(whole["test_loss"], rel=1e-4)  # it may come from another processor
