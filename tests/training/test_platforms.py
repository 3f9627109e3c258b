"""What differs on Windows and on Macs."""

import io
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from torch_backprop.kernels import calibration
from torch_backprop.training import TrainingError, ranks, runs
from torch_backprop.training.cli import main

pytestmark = pytest.mark.usefixtures("in_scratch_folder", "without_pictures")


@pytest.mark.parametrize("refusals", [3, 99])
def test_a_file_that_another_program_has_open_is_replaced_once_it_lets_go(refusals, monkeypatch):
    def replace(self, target, replace=Path.replace):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    pauses, path = [], Path("file")
    path.write_text("old")
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(runs.time, "sleep", pauses.append)
    if refusals == 3:
        runs.write_whole(path, b"new")
    else:
        with pytest.raises(TrainingError, match="Access is denied"):
            runs.write_whole(path, b"new")
    assert path.read_text() == ("new" if refusals == 3 else "old")
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize(
    ("platform", "folder", "expected"),
    [("win32", r"runs\digits-1", r"runs\digits-1"), ("win32", "a b&c's", '"a b&c\'s"'), ("linux", "a b", "'a b'")],
)
def test_commands_are_quoted_for_the_users_shell(platform, folder, expected, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert runs.quoted(folder) == expected


def test_predictions_sent_to_a_file_keep_any_name(monkeypatch):
    main(["train", "--epochs", "1", "--out", "run", "--device", "cpu"])
    Image.new("L", (8, 8)).save("猫.png")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", file := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["predict", "run", "猫.png"])
    file.flush()
    assert file.buffer.getvalue().decode().startswith("猫.png\t")


def test_an_apple_gpu_is_picked_if_there_is_one_and_no_other_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no Apple GPU"):
        main(["train", "--device", "mps"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert ranks.choose_device("auto").type == "mps"
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ranks.choose_device("auto").type == "cpu"
    with pytest.raises(TrainingError, match="several processes"):
        ranks.choose_device("mps")


def test_a_run_that_resumes_without_its_cache_keeps_its_choices_of_kernels(monkeypatch):
    monkeypatch.setattr(calibration, "choices", {"some machine, some op": False})
    main(["train", "--epochs", "1", "--out", "run", "--device", "cpu"])
    Path("run", runs.METRICS).unlink()
    calibration.choices.clear()
    main(["train", "--resume", "run", "--device", "cpu"])
    assert calibration.choices["some machine, some op"] is False
