import re
import runpy

import pytest
import torch

from tests.helpers import ROOT
from torch_backprop.core.twins import TWINS
from torch_backprop.nn.twin_modules import TWIN_CLASSES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "docs"})
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_reference_is_up_to_date_and_complete():
    """Run docs/write_reference.py to bring it up to date."""
    written = (ROOT / "docs" / "reference.md").read_text()
    if hasattr(torch.nn, "LinearCrossEntropyLoss"):  # the page is written with the newest PyTorch
        assert written == runpy.run_path(str(ROOT / "docs" / "write_reference.py"))["page"]()
    for twin in (*TWIN_CLASSES.values(), *TWINS.values()):
        assert f"`{twin.__name__}`" in written
    for entry in written.split("\n**")[1:]:
        assert "Saves" in entry.split("\n#")[0], entry
