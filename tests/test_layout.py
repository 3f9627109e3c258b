"""The shape of the package. `lint-imports` checks its imports."""

import ast

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "torch_backprop"
FLAGS = {"replayable", "overwrites", "joins_inputs", "needs_float32", "family"}


def test_no_folder_is_crowded():
    for folder in [path.parent for path in PACKAGE.rglob("__init__.py")]:
        assert len([path for path in folder.iterdir() if path.name != "__pycache__"]) <= 16, folder


def test_each_package_has_a_folder_of_tests():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"nn"}  # `properties` covers that
    assert packages <= {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("l[ao]*/**/*.py")), ids=lambda path: path.stem)
def test_a_reader_of_the_mathematics_needs_at_most_six_of_our_ideas(path):
    ideas = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch_backprop.core"):
            ideas |= {alias.name for alias in node.names} if node.module.endswith("core") else {node.module}
        ideas |= FLAGS & {getattr(node, "id", None)}
    assert len(ideas - {"Context"}) <= 6, ideas  # that one is only the type of PyTorch's `ctx`
