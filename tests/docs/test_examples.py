"""The `python` blocks of each page run as one script. A fragment that cannot run alone is marked `py`."""

import re
import runpy

import pytest

from tests.docs.blocks import blocks, run_example
from tests.support.programs import ROOT

PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.stem)
def test_the_examples_run(page, tmp_path):
    run_example("\n\n".join(blocks(page, "python")), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#]+)[^)]*\)", text) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_speed_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "docs/chart.py"))
    assert chart["TARGET"].read_text() == chart["render"](), "run: python docs/chart.py"
