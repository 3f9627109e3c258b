import json
import pickle
import struct
import urllib.error

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_backprop as tb
from tests.helpers import ROOT, our_nodes, python
from torch_backprop.training import TrainingError, batches, build_model, load, loop
from torch_backprop.training.cli import main
from torch_backprop.training.data import hold_out
from torch_backprop.training.models import MODELS


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_the_bare_command_learns_digits_and_fills_tensorboard(tmp_path, capsys, device):
    main(["train", "--device", device])
    run = tmp_path / "runs" / "digits-1"
    assert capsys.readouterr().out.splitlines()[-1] == "tensorboard --logdir runs/digits-1"
    assert metrics(run)["test_accuracy"] >= 0.95
    assert sum(metrics(run)["images"].values()) == 1797
    events = EventAccumulator(str(run)).Reload()
    expected = {"loss/train", "accuracy/validation", "learning_rate", "throughput/images_per_second", "gradient_norm/1"}
    assert expected <= set(events.Tags()["scalars"])
    assert {"weights/1.weight", "gradients/1.weight"} <= set(events.Tags()["histograms"])
    assert events.Tags()["images"] == ["predictions"]
    assert len(events.Scalars("accuracy/test")) == 1
    tb.revert(build_model("mlp", (1, 8, 8), 10)).load_state_dict(torch.load(run / "weights.pt"))


def test_the_seed_decides_the_run_and_no_run_is_overwritten(tmp_path):
    for seed in "001":
        main(["train", "--epochs", "1", "--seed", seed, "--device", "cpu"])
    first, again, other = (metrics(tmp_path / "runs" / f"digits-{number}")["test_loss"] for number in (1, 2, 3))
    assert first == again != other
    with pytest.raises(SystemExit, match="already holds a run"):
        main(["train", "--out", "runs/digits-1"])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 5, 13), (1, 1, 1)])
def test_models_fit_any_image_and_run_our_backward(name, shape):
    scores = build_model(name, shape, 7)(torch.randn(3, *shape))
    assert scores.shape == (3, 7)
    assert our_nodes(scores)


def test_validation_is_stratified_and_apart_from_training():
    split = load("digits").train
    split = split._replace(images=torch.arange(len(split.labels)))
    rest, held = hold_out(split, 0.1, 5000, seed=3)
    assert sorted([*rest.images.tolist(), *held.images.tolist()]) == split.images.tolist()
    assert (held.labels.bincount() - split.labels.bincount() / 10).abs().max() <= 0.5


def test_augmentation_moves_and_mirrors_whole_images():
    image = torch.arange(2 * 5 * 6, dtype=torch.uint8).view(2, 5, 6)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1), "replicate")
    crops = [padded[:, top : top + 5, left : left + 6] for top in range(3) for left in range(3)]
    got = batches.augment(image.expand(400, -1, -1, -1), 1, True, torch.Generator().manual_seed(0))
    assert torch.equal(got.unique(dim=0), torch.stack([*crops, *(crop.flip(2) for crop in crops)]).unique(dim=0))


def write_mnist(root, name="MNIST"):
    (raw := root / name / "raw").mkdir(parents=True)
    for prefix, count in (("train", 60), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.repeat(labels * 25, 28 * 28)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images.tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


@pytest.mark.parametrize(("name", "folder"), [("mnist", "MNIST"), ("Fashion-MNIST", "FashionMNIST")])
def test_idx_files_load(name, folder, tmp_path):
    write_mnist(tmp_path, folder)
    data = load(name, tmp_path)
    assert data.shape == (1, 28, 28)
    assert torch.equal(data.test.images[:, 0, 3, 4].long(), data.test.labels * 25)


def test_cifar10_loads_from_the_official_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)  # these are not the real files
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(10, 3072), dtype=np.uint8)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": list(range(10))}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    assert torch.equal(load("cifar10", tmp_path).test.images, torch.from_numpy(pixels).view(10, 3, 32, 32))
    main(["train", "cifar10", "--data", str(tmp_path), "--epochs", "1", "--out", "out"])
    assert metrics(tmp_path / "out")["images"] == {"train": 40, "validation": 10, "test": 10}


@pytest.mark.parametrize(
    ("name", "module", "advice"), [("mnist", "mnist", "MNIST/raw"), ("cifar10", "cifar", "cifar-10-python.tar.gz")]
)
def test_a_failed_download_says_where_to_put_the_files(name, module, advice, monkeypatch):
    def offline(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(getattr(torchvision.datasets, module), "download_and_extract_archive", offline)
    with pytest.raises(SystemExit, match=f"could not download.*{advice}"):
        main(["train", name])


CLASSES = {"$dark^$ <b>": 40, "très clair": 210}


@pytest.fixture
def folder(tmp_path):
    for split in ("Train", "test"):
        for name, level in CLASSES.items():
            (place := tmp_path / "pets" / split / name).mkdir(parents=True)
            grey = Image.new("L", (12, 10), level)
            grey.save(place / "grey.JPG")
            grey.convert("P").save(place / "palette.gif")
            grey.convert("RGBA").resize((30, 17)).save(place / "big.png")
            Image.fromarray(np.full((10, 12), level * 257, np.uint16)).save(place / "deep.png")
            for stray in (".DS_Store", "._grey.JPG", "Thumbs.db", "../notes.txt"):
                (place / stray).write_text("stray")
        (tmp_path / "pets" / split / ".ipynb_checkpoints").mkdir()
    return tmp_path / "pets"


def test_untidy_folders_read_like_clean_ones(folder):
    data = load(folder)
    assert (data.classes, data.shape) == (list(CLASSES), (1, 10, 12))
    levels = torch.tensor(list(CLASSES.values()))[data.train.labels]
    assert len(levels) == 8
    assert (data.train.images - levels.view(-1, 1, 1, 1)).abs().max() <= 1


def test_photographs_are_turned_upright(folder):
    pixels, exif = np.zeros((12, 10, 3), np.uint8), Image.Exif()
    pixels[:, :5, 0], exif[0x0112] = 255, 6  # red on the left, which is the top once turned
    Image.fromarray(pixels).save(folder / "test" / "très clair" / "z.png", exif=exif)
    red = load(folder).test.images[-1, 0]
    assert red[:5].min() == 255
    assert red[5:].max() == 0


def test_folder_faults_name_their_cause(folder):
    (folder / "test" / "très clair" / "broken.png").write_bytes(b"\x89PNG")
    with pytest.raises(TrainingError, match=r"broken\.png"):
        load(folder)
    (folder / "test" / "extra").mkdir()
    with pytest.raises(TrainingError, match="extra holds no images"):
        load(folder)
    Image.new("L", (2, 2)).save(folder / "test" / "extra" / "a.png")
    with pytest.raises(TrainingError, match="'extra' is in only one"):
        load(folder)
    with pytest.raises(TrainingError, match="neither a folder nor one of"):
        load("nmist")


@pytest.mark.parametrize("option", ["--epochs=0", "--batch-size=-1", "--lr=nan", "--model=vit", "--seed=x"])
def test_bad_options_are_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", option])
    assert option.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_gpu_and_a_diverged_run_give_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        main(["train", "--device", "cuda"])
    with pytest.raises(SystemExit, match="lower --lr"):
        main(["train", "--lr", "1e30"])


def test_the_schedule_rises_and_falls():
    rates = [loop.one_cycle(step, 100) for step in range(100)]
    assert rates[:20] == sorted(rates[:20])
    assert rates[20:] == sorted(rates[20:], reverse=True)
    assert 0 < min(rates) < 0.01 < 0.97 < max(rates) <= 1


def test_the_examples_run(folder, tmp_path):
    write_mnist(tmp_path)
    Image.new("RGB", (12, 10), "red").save(folder / "Train" / "très clair" / "red.png")
    python(ROOT / "examples" / "mnist.py", "--data", tmp_path, "--epochs", 1, cwd=tmp_path)
    python(ROOT / "examples" / "cifar10.py", folder, "--epochs", 1, cwd=tmp_path)
    assert metrics(tmp_path / "runs" / "mnist-1")["images"]["test"] == 20
    assert metrics(tmp_path / "runs" / "pets-1")["classes"] == list(CLASSES)
