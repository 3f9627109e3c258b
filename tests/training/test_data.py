"""Data sets, users' folders, splits and batches."""

import json
import pickle
import shutil
import struct
import types
import urllib.error

import numpy as np
import psutil
import pytest
import torch
import torchvision
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import run_script
from torch_backprop.training import Split, TrainingError, batches, load, train
from torch_backprop.training.cli import main
from torch_backprop.training.data import images
from torch_backprop.training.data.splits import fold_splits, validation_split
from torch_backprop.training.optimization.recipes import Recipe

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def numbered():
    data = load("digits")
    data.train.images.view(torch.int64)[:, 0, 0, 0] = torch.arange(len(data.train.labels))
    return data, lambda split: split.images.view(torch.int64)[:, 0, 0, 0].tolist()


def test_validation_and_folds_are_stratified_and_apart_from_training():
    data, numbers = numbered()
    folds, counts = list(fold_splits(data, 10, seed=3)), data.train.labels.bincount()
    for rest, held in (validation_split(data, seed=3), *folds):
        assert sorted(numbers(rest) + numbers(held)) == numbers(data.train)
        assert (held.labels.bincount() - counts / 10).abs().max() < 1
    assert sorted(number for _, held in folds for number in numbers(held)) == numbers(data.train)


def test_augmentation_moves_whole_images_and_mirrors_each_in_every_other_epoch():
    image = torch.arange(2 * 5 * 6, dtype=torch.uint8).view(2, 5, 6)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1), "replicate")
    crops = [padded[:, top : top + 5, left : left + 6] for top in range(3) for left in range(3)]
    split, recipe = Split(image.expand(400, -1, -1, -1), torch.zeros(400)), Recipe(2, 8, 1.0, shift=1, flip=True)
    first, second = (batches.Epoch(split, recipe, 0, number).augmented(torch.arange(400)).images for number in (0, 1))
    assert torch.equal(first.unique(dim=0), torch.stack([*crops, *(crop.flip(2) for crop in crops)]).unique(dim=0))
    assert torch.equal(first[:, 0, 2, 2] < first[:, 0, 2, 3], second[:, 0, 2, 2] > second[:, 0, 2, 3])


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
    metrics = train("linear", load("cifar10", tmp_path), tmp_path / "out", epochs=1)
    assert metrics["images"] == {"train": 40, "validation": 10, "test": 10}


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


def counts(data):
    return [split and len(split.labels) for split in (data.train, data.validation, data.test)]


def test_the_usual_layouts(folder):
    shutil.copytree(folder / "test", folder / "val")
    assert counts(load(folder)) == [8, 8, 8]
    shutil.rmtree(folder / "test")
    assert counts(load(folder)) == [8, None, 8]
    shutil.rmtree(folder / "val")
    assert counts(load(folder)) == counts(load(folder / "Train")) == [6, None, 2]
    shutil.copytree(folder / "Train" / "très clair", folder / "test")  # with no labels, as in a competition
    assert counts(load(folder)) == [6, None, 2]
    (folder / "Train" / "très clair").rename(folder / "Train" / "train")
    assert load(folder / "Train").classes == ["$dark^$ <b>", "train"]


def test_a_set_too_large_for_memory_is_refused_before_it_is_read(folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10_000))
    monkeypatch.delattr(images, "decode")
    with pytest.raises(TrainingError, match=r"the 16 images under .* need .* MiB of memory at 12x10"):
        load(folder)


def test_a_folder_trains_and_labels_new_images_and_its_names_stay_text(folder, tmp_path, capsys):
    main(["train", str(folder), "--model", "linear", "--out", "run", "--epochs", "30", "--lr", "0.01"])
    assert list(json.loads((tmp_path / "run" / "metrics.json").read_text())["per_class"]) == list(CLASSES)
    table = EventAccumulator("run").Reload().Tensors("per_class/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "&lt;b&gt;" in table
    Image.new("RGB", (300, 200), (230, 200, 190)).save("new.JPEG")
    capsys.readouterr()
    main(["predict", "run", "new.JPEG", str(folder / "test" / "$dark^$ <b>")])
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [label for _, label, _ in lines] == ["très clair", *["$dark^$ <b>"] * 4]
    assert lines[0][0] == "new.JPEG"
    for arguments, cause in (["run", "old.png"], "no file old.png"), (["pets", "new.JPEG"], "pets holds no checkpoint"):
        with pytest.raises(SystemExit, match=cause):
            main(["predict", *arguments])


def test_the_examples_run(folder, tmp_path):
    write_mnist(tmp_path)
    Image.new("RGB", (12, 10), "red").save(folder / "Train" / "très clair" / "red.png")
    run_script("mnist.py", "--data", tmp_path, "--epochs", 1)
    run_script("cifar10.py", folder, "--epochs", 1)
    assert json.loads((tmp_path / "runs" / "mnist-1" / "metrics.json").read_text())["images"]["test"] == 20
    assert (tmp_path / "runs" / "pets-1" / "weights.pt").exists()
