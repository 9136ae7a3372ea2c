import functools
import pickle
import re
import sys

import cloudpickle
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from tests.project import digest

HELPER = "def helper(x):\n    return x + 111\n"
CALL = "def step(x):\n    return helper(x)\n"

# In each, changing 111 to 222 changes what `step` returns.
EDITS = {
    "body": "def step(x): return x + 111",
    "default": "def step(x, k=111): return x + k",
    "keyword default": "def step(x, *, k=111): return x + k",
    "constant": "K = 111\ndef step(x): return x + K",
    "nested constant": "C = {'a': [{'k': 111}]}\ndef step(x): return x + C['a'][0]['k']",
    "constant in a lambda": "K = 111\ndef step(x): return [(lambda: K)() for _ in x]",
    "constant in a class body": "K = 111\ndef step(x):\n class A: k = K\n return A.k",
    "set literal": "def step(x): return x in {'a', 'b', 111}",
    "array": "import numpy as np\nW = np.array([111])\ndef step(x): return x * W",
    "helper": HELPER + CALL,
    "shadowed builtin": "def abs(x): return 111\ndef step(x): return abs(x)",
    "closure": "def make(k): return lambda x: x + k\nstep = make(111)",
    "partial": "import functools, operator\nstep = functools.partial(operator.add, 111)",
    "function attribute": "def step(x): return step.k\nstep.k = 111",
    "table of functions": HELPER + "T = {'a': helper}\ndef step(x): return T['a'](x)",
    "mutual recursion": "def step(n): return odd(n)\ndef odd(n): return n and step(n - 1) or 111",
    "lru_cache": "import functools\n@functools.lru_cache\n" + HELPER + CALL,
    "decorator's argument": """
        import functools
        def scaled(k):
            return lambda f: functools.wraps(f)(lambda x: f(x) * k)
        @scaled(111)
        def step(x): return x
        """,
    "wrapper with a library's name": """
        import functools, statistics
        @functools.wraps(statistics.mean)
        def step(x): return statistics.mean(x) + 111
        """,
    "library's wrapper": "import numpy as np\n@np.errstate(all='ignore')\n" + HELPER + CALL,
    "context manager": """
        import contextlib
        @contextlib.contextmanager
        def given(): yield 111
        def step(x):
            with given() as k: return k
        """,
    "singledispatch": """
        import functools
        @functools.singledispatch
        def step(x): return x
        @step.register
        def _(x: int): return 111
        """,
    "curry": "import toolz\n@toolz.curry\ndef add(a, b): return a + b + 111\nstep = add(1)",
    "vectorize": "import numpy as np\n" + HELPER + "step = np.vectorize(helper)\nstep([1])",
    "delayed function": "import dask\n@dask.delayed\ndef step(x): return 111",
    "step": "import dask_hybrid as dh\n@dh.step\n" + HELPER + "@dh.step(movable=True)\n" + CALL,
    "method": "class A:\n def f(self, x): return self.g()\n def g(self): return 111\nstep = A().f",
    "base class": "class A:\n def __call__(s, x): return 111\nclass B(A): pass\nstep = B()",
    "metaclass": "class M(type):\n def __call__(c, x): return 111\nclass step(metaclass=M): pass",
    "class attribute": "class C: k = 111\ndef step(x): return C.k",
    "instance": "class C: pass\nc = C()\nc.k = 111\ndef step(x): return c.k",
    "slots": "class C: __slots__ = ('k',)\nc = C()\nc.k = 111\ndef step(x): return c.k",
    "property": "class C:\n @property\n def k(s): return 111\ndef step(x): return C().k",
    "static method": "class C:\n @staticmethod\n def k(): return 111\nstep = lambda x: C.k()",
    "state that pickle drops": """
        class C:
            def __getstate__(self): return {}
            def __call__(self, x): return self.k
        step = C()
        step.k = 111
        """,
    "singleton that pickles by name": """
        class C:
            def __reduce__(self): return "step"
            def __call__(self, x): return self.k
        step = C()
        step.k = 111
        """,
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C: k: int = 111\nstep = C",
    "default factory": """
        from dataclasses import dataclass, field
        @dataclass(frozen=True)
        class C: k: list[int] = field(default_factory=lambda: [111])
        def step(x): return C().k
        """,
    "named tuple": "import typing\nclass C(typing.NamedTuple): k: int = 111\nstep = C",
    "generic abstract class": """
        import abc, typing
        class step(abc.ABC, typing.Generic[typing.TypeVar("T")]): k = 111
        """,
    "enum": "import enum\nclass E(enum.Enum): A = 111\ndef step(x, e=E.A): return e.value",
    "subclass of str": "class S(str):\n def f(s): return 111\nstep = S('a').f",
    "regex": "import re\nstep = re.compile('111').findall",
    "bound builtin": "step = {'a': 111}.get",
    "itemgetter": "import operator\nstep = operator.itemgetter(111)",
    "query variable": "K = 111\ndef step(frame): return frame.query('a > @K')",
    "docstring that is read": "def f(): '111'\ndef step(x): return f.__doc__",
    "patched library": """
        import colorsys
        colorsys.mine = lambda: 111
        def step(x): return colorsys.mine()
        """,
    "pandas accessor": """
        import warnings, pandas as pd
        with warnings.catch_warnings(action="ignore"):
            @pd.api.extensions.register_series_accessor("mine")
            class Mine:
                def __init__(self, series): self.k = 111
        def step(series): return series.mine.k
        """,
}

IMPORTS = {
    "from": "from pkg.lib import helper\n" + CALL,
    "attribute": "import pkg.lib\ndef step(x): return pkg.lib.helper(x)",
    "alias": "import pkg.lib as L\ndef step(x): return L.helper(x)",
    "getattr": "from pkg import lib\ndef step(x): return getattr(lib, x)(1)",
    "module as default": "from pkg import lib\ndef step(x, m=lib): return m.helper(x)",
    "local from": "def step(x):\n from pkg.lib import helper\n return helper(x)",
    "local dotted": "def step(x):\n import pkg.lib\n return pkg.lib.helper(x)",
    "local alias": "def step(x):\n import pkg.lib as L\n return [L.helper(y) for y in x]",
    "local submodule": "def step(x):\n from pkg import lib\n return lib.helper(x)",
    "local relative": "from pkg.front import step",
    "enclosing": "def f():\n from pkg import lib\n return lambda x: lib.helper(x)\nstep = f()",
    "lazy package": "import pkg\ndef step(x): return pkg.lazy(x)",
    "unimportable": "def step(x):\n from pkg.device import f\n return f(x)",
    "named GPU body": "import dask_hybrid as dh\nstep = dh.hybrid(abs, 'pkg.device:f')",
}
PACKAGE = {
    "pkg__init": """
        def __getattr__(name):
            if name != "lazy": raise AttributeError(name)
            from .lib import helper
            return helper
        """,
    "pkg__lib": HELPER,
    "pkg__front": "def step(x):\n from .lib import helper\n return helper(x)",
    "pkg__device": "import absent_gpu_package\nfrom . import lib\ndef f(x): return lib.helper(x)",
}


@pytest.fixture(autouse=True)
def unpatch():
    yield
    vars(sys.modules.get("colorsys", functools)).pop("mine", None)
    if "pandas" in sys.modules and "mine" in vars(series := sys.modules["pandas"].Series):
        del series.mine
        series._accessors.discard("mine")


def assert_follows_meaning_and_not_layout(project):
    before = project.digest()
    for file in project.root.rglob("*.py"):
        file.write_text("# A comment.\n\n\n" + file.read_text().replace("\n", "\n\n"))
    assert project.digest() == before
    project.edit("111", "222")
    assert project.digest() != before


@pytest.mark.parametrize("source", EDITS.values(), ids=EDITS)
def test_an_edit_changes_the_digest_and_a_comment_does_not(project, source):
    project.write(job=source)
    assert_follows_meaning_and_not_layout(project)


@pytest.mark.parametrize("source", IMPORTS.values(), ids=IMPORTS)
def test_a_helper_is_followed_into_another_module(project, source):
    project.write(job=source, **PACKAGE)
    assert_follows_meaning_and_not_layout(project)


@pytest.mark.parametrize("name", ["from", "attribute", "local dotted", "local alias", "enclosing"])
def test_an_unused_neighbour_does_not_count(project, name):
    project.write(job=IMPORTS[name], **PACKAGE)
    before = project.digest()
    project.write(pkg__lib=HELPER + "unused = (x for x in ())")
    assert project.digest() == before


def test_line_breaks_and_docstrings_do_not_count(project):
    project.write(job="def step(x):\n try: return f(x, 1)\n except ValueError: return None")
    before = project.digest()
    project.write(
        job='''
        def step(x):
            """Explained."""
            try:
                return f(
                    x,
                    1,
                )
            except ValueError:
                return None
        '''
    )
    assert project.digest() == before


def test_the_reach_of_a_try_counts(project):
    project.write(job="def step(x):\n try:\n  x.a()\n  x.b()\n except: pass")
    before = project.digest()
    project.write(job="def step(x):\n x.a()\n try:\n  x.b()\n except: pass")
    assert project.digest() != before


def test_a_notebook_cell_that_is_run_again_changes_the_digest():
    notebook = {"__name__": "__main__"}
    exec(HELPER + CALL, notebook)
    before = digest(notebook["step"])
    exec(HELPER.replace("111", "222"), notebook)
    assert digest(notebook["step"]) != before


def test_code_that_bears_the_name_of_a_library_is_still_followed():
    script = {"__name__": "json", "__file__": "json.py"}
    exec(HELPER + CALL, script)
    before = digest(script["step"])
    exec(HELPER.replace("111", "222"), script)
    assert digest(script["step"]) != before


def test_a_digest_does_not_depend_on_what_was_fingerprinted_before(project):
    calls = " + ".join(f"f{i}()" for i in range(25))
    project.write(job="".join(f"def f{i}(): return {calls} + {i}\n" for i in range(25)))
    job, shared = project.load(), Fingerprinter()
    for function in (job.f0, job.f7, job.f0, job.f24):
        assert shared.of(function).digest == Fingerprinter().of(function).digest


def test_use_does_not_change_the_digest(project):
    project.write(
        job="""
        import enum, functools, logging, pickle, threading, numpy as np
        log, lock, calls = logging.getLogger(__name__), threading.Lock(), []
        class F(enum.Flag): A = 1; B = 2
        class C: pass
        square = np.vectorize(functools.cache(lambda x: x * x))
        def step(x):
            with lock, open("calls.log", "a") as file:
                log.debug("%s", file.write("called"))
                calls.append(x)
            return square(x), F.A | F.B, pickle.dumps(C())
        """
    )
    step = project.load().step
    before = digest(step)
    step(np.arange(3))
    assert digest(step) == before


def test_a_gpu_body_that_reached_a_worker_by_name_is_followed(project):
    project.write(
        job="import dask_hybrid as dh\ndef body(x): return 111\nstep = dh.hybrid(abs, body)"
    )
    sent, before = cloudpickle.dumps(project.load().step), project.digest()
    assert digest(pickle.loads(sent)) == before
    project.edit("111", "222")
    project.forget()
    assert digest(pickle.loads(sent)) != before


@pytest.mark.parametrize("body", [None, "kernels:body"])
def test_a_worker_that_lacks_a_gpu_body_has_digests_of_its_own(project, body):
    project.write(kernels="def body(x): return x", job="def cpu(x): return 111")
    kernels, job = project.load("kernels"), __import__("job")
    sent = cloudpickle.dumps(dh.hybrid(job.cpu, body or kernels.body))
    digests = {digest(pickle.loads(sent))}
    project.forget()
    (project.root / "kernels.py").unlink()
    for _ in range(2):
        project.forget()
        digests.add(digest(pickle.loads(sent)))
        project.write(job="def cpu(x): return 222")
    assert len(digests) == 3


def test_the_command_line_counts(project, monkeypatch):
    project.write(job="import sys\ndef step(x): return sys.argv[1]")
    monkeypatch.setattr(sys, "argv", ["job", "a"])
    before = project.digest()
    monkeypatch.setattr(sys, "argv", ["job", "b"])
    assert project.digest() != before


REFUSED = {
    "uses eval": "def step(x): return eval(x)",
    "uses globals": "def step(x): return globals()[x]()",
    "uses import_module": "import importlib\ndef step(x): return importlib.import_module(x)",
    "uses sys.modules": "import sys\ndef step(x): return sys.modules[x].f()",
    "uses __subclasses__": "class A: pass\ndef step(x): return A.__subclasses__()",
    "step uses G: a generator": "G = (i for i in ())\ndef step(x): return next(G)",
    "step uses db: .*cannot be pickled": (
        "import sqlite3\ndb = sqlite3.connect(':memory:')\ndef step(x): return db.execute(x)"
    ),
    "open file": "f = open(__file__)\nf.close()\ndef step(x): return f.read()",
    "computed inside": "import dask\nd = dask.delayed(abs)(1)\ndef step(x): return d.compute()",
    "does not show its code": "import numpy as np\nstep = np.frompyfunc(abs, 1, 1)",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_followed_is_refused_with_the_reason(project, reason):
    project.write(job=REFUSED[reason])
    step, shared = project.load().step, Fingerprinter()
    for _ in range(2):
        assert re.search(reason, shared.of([step]).refusal)
    assert shared.of(abs).digest == Fingerprinter().of(abs).digest
