"""The `python` blocks of each page run as one script. A fragment that cannot run alone is marked `py`."""

import re
import runpy

import pytest

from tests.support.programs import ROOT, require_module, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXTRAS = {"torch": "torch", "rllib": "gymnasium", "optuna": "optuna", "sklearn": "sklearn"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.stem
)
def test_the_examples_run(page, tmp_path):
    source = "\n\n".join(BLOCK.findall(page.read_text()))
    for word, module in EXTRAS.items():
        if word in source:
            require_module(module)
    done = run_script(source, tmp_path, cwd=tmp_path, env={"HOME": str(tmp_path)}, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#]+)[^)]*\)", text) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_speed_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "docs/chart.py"))
    assert chart["TARGET"].read_text() == chart["render"](), "run: python docs/chart.py"
