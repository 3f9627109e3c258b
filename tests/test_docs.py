import re

import pytest

from tests.helpers import ROOT
from torch_backprop.conversion.classes import TWIN_CLASSES
from torch_backprop.core.twins import TWINS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "docs"})
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_twin_is_listed():
    listed = set(re.findall(r"`([\w*]+)`", (ROOT / "docs" / "layers.md").read_text()))
    for twin in (*TWIN_CLASSES.values(), *TWINS.values()):
        assert {twin.__name__, re.sub(r"[123]d$", "*d", twin.__name__)} & listed, twin.__name__
