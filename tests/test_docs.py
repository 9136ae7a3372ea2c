"""The manual's samples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from dask_hybrid.core import config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    """The page's Python blocks, but for those after ``<!-- not run -->``."""
    blocks = re.findall(r"(<!-- not run -->\s+)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for skipped, code in blocks if not skipped]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page)], ids=lambda page: page.name
)
def test_a_pages_samples_run_in_order_as_one_script(page, tmp_path):
    (tmp_path / "samples.py").write_text("\n".join(samples(page)))
    run = subprocess.run(
        [sys.executable, "samples.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_settings_page_lists_exactly_the_settings():
    listed = re.findall(r"^\| `([\w.-]+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(config._SETTINGS)
