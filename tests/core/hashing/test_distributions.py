import os
import shutil

import pytest

from dask_hybrid.core.hashing import distributions


@pytest.fixture
def install(project):
    """Installs a distribution as pip would have, before this process started."""

    def install(name, version, source="def f(): pass", requires=(), editable=False, running=False):
        for old in project.root.glob(f"{name}_dist-*"):
            shutil.rmtree(old)
        project.write(**{f"{name}__init": source})
        info = project.root / f"{name}_dist-{version}.dist-info"
        info.mkdir()
        entry = f"{name}.pth" if editable else f"{name}/__init__.py"
        (info / "RECORD").write_text(f"{entry},sha256={source.encode().hex() * (not editable)},1\n")
        (info / "METADATA").write_text("".join(f"Requires-Dist: {r}\n" for r in requires))
        if not running:
            os.utime(info, (0, 0))
        project.forget()
        forget()

    def forget():
        distributions._version.cache_clear()
        for function in (
            "_installed",
            "_owners",
            "_with_dependencies",
            "_requirements",
            "_release",
        ):
            getattr(distributions, function).cache_clear()

    yield install
    forget()


USES = [
    "import lib\ndef step(): return lib.f()",
    "from lib import f as step",
    "def step():\n import lib\n return lib.f()",
]


@pytest.mark.parametrize("source", USES)
def test_upgrading_a_library_or_what_it_needs_counts_and_nothing_else_does(
    project, install, source
):
    project.write(job=source)
    install("lib", "1.0", requires=["Base.Dist>=1", "other-dist; extra == 'test'"])
    install("base", "1.0")
    first = project.digest()
    install("other", "1.0")
    assert project.digest() == first
    install("base", "2.0")
    second = project.digest()
    install("lib", "1.1", requires=["base-dist"])
    assert len({first, second, project.digest()}) == 3


@pytest.mark.parametrize("editable", [False, True])
def test_other_code_under_the_same_version_counts(project, install, editable):
    project.write(job=USES[0])
    install("lib", "1.0", "def f(): return 1", editable=editable)
    before = project.digest()
    install("lib", "1.0", "def f(): return 2", editable=editable)
    assert project.digest() != before


def test_a_process_that_outlived_an_upgrade_shares_no_digest_with_later_ones(project, install):
    project.write(job=USES[0])
    install("lib", "2.0", running=True)
    during = project.digest()
    install("lib", "2.0")
    assert project.digest() != during


def test_a_library_that_only_workers_have_counts_there(project, install):
    project.write(job=USES[2])
    digests = {project.digest()}
    for version in ("1.0", "2.0"):
        install("lib", version)
        digests.add(project.digest())
    assert len(digests) == 3
