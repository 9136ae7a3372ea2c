"""The manual's programs run and print what it shows, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

import dask_hybrid as dh
from dask_hybrid.core import config
from tests.servers import web_store

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
JOBS = sorted((DOCS / "jobs").glob("*.md"))


def samples(page):
    """The page's Python blocks, but for those after ``<!-- not run -->``."""
    blocks = re.findall(r"(<!-- not run -->\s+)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for skipped, code in blocks if not skipped]


def run(command, folder):
    """The output of a shell command, for which ``python`` is this one."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": {**os.environ, "PATH": path}}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, **options)
    # Dask logs a traceback of its own if a heartbeat meets the shutdown.
    assert done.returncode == 0 and not re.search(r'File ".*/dask_hybrid/', done.stderr), (
        done.stderr
    )
    return done.stdout


def follow(job, folder, replacing=None):
    """Save a job's program and run its commands, as a reader would. Yields each one's output.

    That must begin with what the page shows, up to any "...".
    """
    text = (DOCS / "jobs" / job).read_text()
    for theirs, ours in (replacing or {}).items():
        assert theirs in text
        text = text.replace(theirs, ours)
    (program,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (folder / re.search(r"as\s+`(\w+\.py)`", text)[1]).write_text(program)
    for command, shown in re.findall(r"^\$ (.*)\n([^$`]*)", text, re.MULTILINE):
        output = run(command, folder)
        assert output.startswith(shown.partition("...")[0]), output
        yield output


def test_the_laptop_job_is_rewritten_and_keeps_its_result(tmp_path):
    (output,) = follow("laptop.md", tmp_path)
    assert "+ tile" in output and "+ select" in output


@pytest.mark.slow
def test_the_gpu_job_runs_on_both_pools(tmp_path):
    (output,) = follow("gpu.md", tmp_path)
    assert re.search(r"^CPU .*\nGPU +emulated GPU +1 ", output, re.MULTILINE)


def test_the_remote_job_runs_again_without_its_server(tmp_path):
    store = tmp_path / "source"
    weather = xr.Dataset({"t": ("time", [1.0, 2.0, 4.0, 8.0])}).chunk(time=2)
    weather.to_zarr(store, zarr_format=2)
    with web_store() as web:
        for file in filter(Path.is_file, store.rglob("*")):
            web.put(f"weather.zarr/{file.relative_to(store)}", file.read_bytes())
        runs = follow("remote-data.md", tmp_path, {"https://example.org": web.url})
        online = next(runs)
    (offline,) = runs
    assert "3.75" in online and offline == online


def test_the_job_that_keeps_results_hits_after_an_append(tmp_path):
    first, second = follow("keep-results.md", tmp_path)
    assert first.endswith("274.15\n") and second.endswith("274.15\n")


@pytest.mark.slow
def test_the_training_job_learns_its_weights(tmp_path):
    pytest.importorskip("torch")
    assert list(follow("training-loop.md", tmp_path)) == ["[1. 1. 1. 1.]\n"]


@pytest.mark.slow
@pytest.mark.usefixtures("our_slurm")
def test_the_slurm_job_runs_on_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_HYBRID__EMULATE_GPU", "true")
    site = {f'"queue": "{name}"': '"queue": "main"' for name in ("compute", "gpu")}
    site['"ib0"'] = '"lo"'
    (output,) = follow("slurm.md", tmp_path, site)
    assert "sqrt" in output and list((tmp_path / "logs").iterdir())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page)], ids=lambda page: page.name
)
def test_a_pages_samples_run_in_order_as_one_script(page, tmp_path):
    (tmp_path / "samples.py").write_text("\n".join(samples(page)))
    run("python samples.py", tmp_path)


@pytest.mark.parametrize("page", [*PAGES, *JOBS, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] + JOBS if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_page_of_names_lists_exactly_the_public_ones():
    listed = set(re.findall(r"`dh\.(\w+)`", (DOCS / "names.md").read_text()))
    assert listed == set(dh.__all__)


def test_the_settings_page_lists_exactly_the_settings():
    listed = re.findall(r"^\| `([\w.-]+)`", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(config._SETTINGS)
