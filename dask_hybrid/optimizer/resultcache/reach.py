"""What some code could read or do that Python would not report, judged by its text and its data.

The recorder asks. The rules are blunt, since a miss is always right.
"""

from __future__ import annotations

import inspect
import os
import pickle
import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import translate
from functools import cache
from typing import Any

import fsspec
import numpy as np
from fsspec import AbstractFileSystem

from dask_hybrid.core.graph.walking import SCALARS, TaskWalker, held_by, is_users, start_of
from dask_hybrid.core.hashing.code import HANDLER
from dask_hybrid.core.hashing.distributions import compiled_behind
from dask_hybrid.core.hashing.hasher import LONGEST_PATH, Mentions, Reach
from dask_hybrid.devices.current import current_client
from dask_hybrid.optimizer.resultcache import filesystems

#: By package, the names that show a use; ``*`` is any. Those under "" need no package.
Table = Mapping[str, str]
#: By a random generator, or the name of a global one, how to get its state.
Generators = dict[Any, Callable[[], Any]]

# Beside these, any compiled package that is not in `_KNOWN`, and any package that requires one.
_NATIVE_READERS: Table = {
    **dict.fromkeys(("ctypes", "_ctypes", "dbm", "linecache", "shelve"), "*"),
    **dict.fromkeys(("sqlite3", "_sqlite3", "h5netcdf", "h5py", "netCDF4", "tables"), "*"),
    **dict.fromkeys(("duckdb", "lmdb", "osgeo", "rasterio", "rioxarray", "soundfile"), "*"),
    "PIL": "truetype FreeTypeFont",
    "cv2": "imread* imcount VideoCapture FileStorage readNet* *Classifier load*",
    "dask": "read_parquet",  # when a step calls it, perhaps with pyarrow's own filesystem
    "pandas": "read_parquet read_feather read_orc read_hdf HDFStore read_",
    "pkgutil": "get_data",
    "pyarrow": "read* open* dataset *File *Dataset *Reader memory_map input_stream *FileSystem",
    "scipy": "mmread mminfo",
    "tokenizers": "from_file from_pretrained read_file *BPETokenizer BertWordPiece* train",
    "sentencepiece": "*",
    "torch": "from_file jit",
    "torchvision": "read_* decode_image VideoReader",
    "xarray": "open_data* open_mfdataset open_groups load_data*",
}
# These read only through Python, or else through the names above.
_KNOWN = {
    *("PIL", "bottleneck", "cftime", "charset_normalizer", "cupy", "cupyx", "cytoolz", "flox"),
    *("dask", "dask_hybrid", "dask_image", "distributed", "fsspec", "imagecodecs", "llvmlite"),
    *("loguru", "markupsafe", "matplotlib", "ml_dtypes", "msgpack", "msgspec", "numba", "numbagg"),
    *("numcodecs", "numexpr", "numpy", "numpy_groupies", "orjson", "pint", "psutil", "pydantic"),
    *("pydantic_core", "regex", "s3fs", "scipy", "shapely", "skimage", "sklearn", "sparse"),
    *("tiktoken", "tlz", "toolz", "ujson", "upath", "xxhash", "yaml", "zarr", "zstandard"),
}
# Python raises no audit event for `stat`.
_PROBES: Table = {
    "": "exists lexists isfile isdir islink is_file is_dir is_symlink stat lstat getsize getmtime"
    " getctime access readlink realpath resolve samefile which"
}
# These ask `stat` first, so code that catches their error leaves no sign of the missing file.
_WARY_READERS: Table = {
    "": "loadtxt genfromtxt fromregex read_json imread open_zarr",
    "zarr": "open* load",
}
# These keep their connections or processes, so a later call would show no new one.
_SERVICES: Table = {
    **dict.fromkeys(("aiohttp", "boto3", "grpc", "httpx", "pycurl", "pymongo", "redis"), "*"),
    **dict.fromkeys(("asyncpg", "MySQLdb", "psycopg", "psycopg2", "pymysql", "pyodbc"), "*"),
    "sqlalchemy": "*",
    "concurrent": "ProcessPoolExecutor",
    "dask": "_read_sql_chunk",
    "distributed": "get_client worker_client",
    "joblib": "Parallel",
    "loky": "*",
    "pandas": "read_sql*",
}
_NATIVE_WRITERS: Table = {
    "": "to_netcdf to_hdf",
    "cv2": "imwrite* VideoWriter",
    "pyarrow": "write_* *Writer",
    "scipy": "mmwrite",
    "torch": "save",
}
# These find code by a name that is known only at run time.
_FINDERS: Table = {
    "": "SourceFileLoader",
    "hydra": "instantiate call get_class get_method get_object",
    "importlib": "import_module",
    "inspect": "getmodule",
    "pkgutil": "resolve_name",
    "pydoc": "locate",
}
_CHANCE: Table = {
    "": "urandom uuid1 uuid4 SystemRandom",
    "numpy": "RandomState",
    "random": "Random",
    "secrets": "*",
    "torch": "seed",
}
# These draw from no global generator, unless one of the names below shows it.
_NO_DRAWS = {
    *("PIL", "cv2", "dask", "dask_hybrid", "fsspec", "h5py", "numpy", "pandas", "pyarrow", "scipy"),
    *("cytoolz", "tlz", "toolz", "xarray", "zarr", *sys.stdlib_module_names),
}
_DRAWS = re.compile("rand|rvs|sampl|shuffle|stats|cluster|optimize|sparse", re.I)
_WORKING_DIRECTORY: Table = {"": "getcwd cwd abspath absolute relpath realpath resolve"}
# The standard library reads these variables for them.
_VARIABLES: Mapping[str, Table] = {
    "HOME": {"": "expanduser home"},
    "TZ": {"": "fromtimestamp timestamp localtime mktime astimezone ctime tzlocal"},
}
_ANY_VARIABLE: Table = {
    **dict.fromkeys(("decouple", "environs", "getpass", "pydantic_settings"), "*"),
    "pydantic": "BaseSettings",
}
_THREADS = frozenset({"Thread", "ThreadPool", "ThreadPoolExecutor", "submit", "run_in_executor"})
_SYSTEM = ("os", "posix", "genericpath", "posixpath", "pathlib", "uuid")
_FILESYSTEM_READS = re.compile(
    "_?(cat|get|info|l?exists|is|size|ukey|check|mod|created|find|glob|du|ls|walk|expand|local_path)"
)


def obstacle(reach: Reach, undeclared: Reach, *, unknown: bool = True) -> str | None:
    """Why the result of this code cannot be stored, as the end of a sentence about the code.

    `unknown` is as in `hidden_reader`.
    """
    if name := _first_use(reach, _SERVICES) or _computes_on_cluster(reach):
        return f"uses {name}, whose answers cannot be checked; do that outside, and pass the value"
    if name := _first_use(reach, _FINDERS):
        return f"uses {name}, so the code that it runs cannot be followed; refer to that by name"
    if name := _first_use(reach, _NATIVE_WRITERS):
        return f"uses {name}, and a hit would not write the file; return the data instead"
    if name := hidden_reader(undeclared, unknown=unknown):
        return (
            f"reaches {name}, which looks at files unseen; list them in inputs=, or make the"
            " function a dh.step with inputs=[] if they are all among its arguments"
        )
    return None


def global_in_expression(mentions: Mentions) -> str | None:
    """A global that only a string names, if pandas or numexpr may look it up for that string."""
    if not mentions.scopes:
        return None
    is_bare = _first_use(mentions.reach, {"numexpr": "evaluate", "pandas": "eval"})
    word = re.compile(r"(?<![\w.])" + ("" if is_bare else "@") + r"(\w+)")
    named = {name for text in mentions.strings for name in word.findall(text)}
    return min(named & set().union(*mentions.scopes) - mentions.reach.names, default=None)


def hidden_reader(reach: Reach, *, unknown: bool = True) -> str | None:
    """The name of something that reads or examines files with no sign, if the code reaches one.

    `unknown` says whether a compiled package that is not known counts as one.
    """
    for function in reach.callables:
        owner = getattr(function, "__self__", None)
        # It was looked up before the recording began.
        if isinstance(owner, AbstractFileSystem) and (
            _FILESYSTEM_READS.match(function.__name__)
            or inspect.iscoroutinefunction(getattr(function, "__wrapped__", None))
        ):
            return f"{type(owner).__name__}.{function.__name__.lstrip('_')}"
    if name := _first_use(reach, _NATIVE_READERS) or _first_use(reach, _PROBES):
        return name
    if reach.names & {HANDLER, "suppress"} and (name := _first_use(reach, _WARY_READERS)):
        return name
    return next(filter(_may_read_natively, sorted(_packages(reach))), None) if unknown else None


def source_of_chance(reach: Reach) -> str | None:
    """The name of something that may make a generator without a seed, if the code reaches one."""
    if uses_threads(reach) and not reach.names.isdisjoint(("random", "rng")):
        return "threads"  # Their draws are not seen.
    return _first_use(reach, _CHANCE)


def global_generators(reach: Reach) -> Generators:
    """The global generators that the code may draw from.

    Another thread's draws move that state too, so those that it cannot reach must be left out.
    """
    if not _packages(reach) <= _NO_DRAWS:
        return GLOBAL_GENERATORS
    modules = (each for each in reach.libraries if not each.startswith("dask"))  # as ``.optimizer``
    words = reach.names.union(modules, *_names_held(reach).values())
    names = [_PYTHONS] * bool(_packages(reach) & {"random", "statistics"})
    names += [_NUMPYS] * any(map(_DRAWS.search, words))
    return {name: GLOBAL_GENERATORS[name] for name in names}


def state_of_generator(generator: Any) -> bytes:
    is_torchs = hasattr(generator, "manual_seed")
    return generator.get_state().numpy().tobytes() if is_torchs else pickle.dumps(generator)


def _state_of_torch() -> list[bytes]:
    """Empty until something draws, so that importing it is no draw, and one after that is."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "compile"):  # It is not imported, or only in part.
        return []
    unused = state_of_generator(torch.Generator().manual_seed(torch.initial_seed()))
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = map(state_of_generator, [torch.default_generator, *on_gpus])
    return [state for state in states if state != unused]


_PYTHONS, _NUMPYS = "Python's global generator", "NumPy's global generator"
GLOBAL_GENERATORS: Generators = {
    _PYTHONS: random.getstate,
    _NUMPYS: lambda: pickle.dumps(np.random.get_state(legacy=False)),
    "PyTorch's global generator": _state_of_torch,
}


def _is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    is_torchs = (type(value).__module__, type(value).__name__) == ("torch._C", "Generator")
    return (isinstance(value, kinds) or is_torchs) and not isinstance(value, random.SystemRandom)


def _may_draw(value: Any) -> bool:
    is_known = type(value).__module__.partition(".")[0] in _NO_DRAWS
    return callable(value) or isinstance(value, Iterator) or not is_known


def uses_threads(reach: Reach) -> bool:
    return not _THREADS.isdisjoint(reach.names.union(*_names_held(reach).values()))


def variables_behind(reach: Reach) -> set[str]:
    """The environment variables that it may read without showing it. "" stands for any."""
    held = _names_held(reach)[""]
    if held & {"getenv", "getenvb", "expandvars"} or _first_use(reach, _ANY_VARIABLE):
        return {""}
    return {name for name, table in _VARIABLES.items() if _first_use(reach, table)}


def uses_working_directory(reach: Reach) -> bool:
    return _first_use(reach, _WORKING_DIRECTORY) is not None


def _computes_on_cluster(reach: Reach) -> str | None:
    """A lazy collection that the code makes is also computed by ``len`` or ``.values``."""
    of_dask = (_names_held(reach)["dask"] | reach.members.get("dask", set())) & reach.names
    found = reach.names & {"compute", "open_zarr", "open_mfdataset"}
    found.update(filter(_pattern("read_* from_*").match, of_dask))
    return f"{min(found)} on the cluster" if found and current_client() else None


def _packages(reach: Reach) -> set[str]:
    return {module.partition(".")[0] for module in reach.libraries}


def _first_use(reach: Reach, table: Table) -> str | None:
    packages, held = _packages(reach), _names_held(reach)
    for package, patterns in table.items():
        if patterns == "*":
            if package in packages:
                return package
            continue
        names = held[package] | reach.members.get(package, set())
        if not package or "*" in names:
            names |= reach.names
        if name := min(filter(_pattern(patterns).match, names), default=None):
            return f"{package}.{name}".lstrip(".")
    return None


def _names_held(reach: Reach) -> dict[str, set[str]]:
    """By package, the names of the callables that are held directly."""
    held: dict[str, set[str]] = defaultdict(set)
    for each in reach.callables:
        home = getattr(each, "__module__", None) or "cv2"  # Its functions do not say.
        package = str(home).partition(".")[0]
        held["" if package in _SYSTEM else package].add(str(getattr(each, "__name__", "")))
    return held


@cache
def _pattern(names: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, names.split())))


def _may_read_natively(package: str) -> bool:
    if package in _KNOWN or package in _NATIVE_READERS:
        return False
    return not compiled_behind(package) <= _KNOWN


# The files that arguments, constants and code name count, whether or not a read is seen. A folder
# or a URL that is only named does not, and nor does a table of paths in the code.

_URL = re.compile(r"(?:[a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]*://[^\s]+$|(?:[a-z]+::)+/")
_PATH_LIKE = re.compile(r"\w.*/|/.*\w|\.[A-Za-z0-9]\w{0,9}$")
_WORD = re.compile(r"[^\W_]|^\./\.")  # The second is how `Path()` is written here.
_FEW = 64  # items of a container; a longer one may be a table of all the paths
_ARCHIVES = ("zip:", "tar:", "libarchive:")


class Arguments(TaskWalker):
    """The strings, paths and random generators in the arguments of one call.

    `is_thorough` also looks through long containers, whose files only a native reader would hide.
    """

    ignored = SCALARS - {np.ndarray}

    def __init__(self, *, is_thorough: bool) -> None:
        self._is_thorough = is_thorough
        self.strings: list[str] = []
        self.generators: list[Any] = []
        self.has_code = False  # which another task may have made, so that its text is unknown

    def visit_items(self, items: Iterable[Any], depth: int) -> None:
        items = start_of(items, sys.maxsize if self._is_thorough else _FEW + 1)
        is_wanted = self._is_thorough or len(items) <= _FEW
        if is_wanted and not self.ignored.issuperset(map(type, items)):
            self.walk(items, depth)
        elif not is_wanted:
            self.has_code |= any(map(_may_draw, items))

    def visit(self, item: Any, depth: int) -> None:
        self.has_code |= _may_draw(item)
        if isinstance(item, str):
            self.strings.append(item)
        elif isinstance(item, np.ndarray):
            if item.dtype.kind in "OUT" and depth:
                self.visit_items(item.ravel().tolist(), depth - 1)
        elif isinstance(item, os.PathLike) and not hasattr(item, "fs"):
            self.strings.append(os.path.join(".", os.fsdecode(item)))
        elif _is_generator(item):
            self.generators.append(item)
        elif not depth or callable(item):
            return
        elif type(item).__module__.startswith("pandas") and hasattr(item, "iloc"):
            columns = [column for _, column in item.items()] if item.ndim == 2 else [item]
            for column in columns:
                if column.dtype.kind in "OUT":
                    self.visit_items(column.tolist(), depth - 1)
        elif is_users(type(item).__module__) or type(item).__name__.endswith("Namespace"):
            self.walk(held_by(item), min(depth - 1, 2))


def is_url(text: str) -> bool:
    return ":" in text and _URL.match(text) is not None and not text.startswith("file://")


def local_paths(strings: Iterable[str]) -> Iterator[str]:
    """Those of `strings` that read as paths. A bare word, as in a vocabulary, does not."""
    for text in strings:
        if ("/" in text or "." in text) and len(text) <= LONGEST_PATH and not is_url(text):
            text = text.strip().removeprefix("file://")  # as from the lines of a list
            if _PATH_LIKE.search(text) and "\n" not in text:
                yield os.path.expanduser(os.path.expandvars(text))


def named_files(mentions: Mentions) -> list[str]:
    """The local files that would count for a computation that has yet to run."""
    paths = [*local_paths(mentions.strings), *implied_paths(mentions)]
    paths += [path for filesystem, path in mentions.handles if filesystem is None]
    return [os.path.abspath(path) for path in paths if os.path.isfile(path)]


def implied_paths(mentions: Mentions) -> set[str]:
    """What the code names by a `Path`, an environment variable, or a name beside its own file."""
    words = [text for text in mentions.strings if _WORD.search(text)]
    variables = [os.environ.get(word, "") for word in words if word.isidentifier()]
    beside = (os.path.join(home, word) for home in set(mentions.homes) for word in words)
    paths = (*mentions.paths, *filter(os.path.exists, (*variables, *beside)))
    return {os.path.join(".", path) for path in paths}


def locate(url: str, mentions: Mentions) -> tuple[Any, str]:
    """The filesystem and path of a URL, by the filesystem or the options that come with it."""
    while url.startswith(_ARCHIVES) and "::" in url:
        url = url.partition("::")[2]  # The archive's version covers its members.
    if not is_url(url):
        return None, url.removeprefix("file://")
    scheme = url.rpartition("::")[2].partition("://")[0]
    for filesystem in mentions.filesystems:
        if scheme in filesystems.protocols(filesystems.origin(filesystem)):
            return filesystems.underlying(filesystem, url)
    # The largest is a whole set, where another may be a part of it, as `client_kwargs` is.
    options = max(mentions.options, key=lambda each: len(repr(each)), default={})
    is_web = scheme in ("http", "https")
    return filesystems.underlying(*fsspec.core.url_to_fs(url, **({} if is_web else options)))


def declared_inputs(inputs: Iterable[Any], args: Any, kwargs: dict[str, Any]) -> list[str]:
    """The paths, globs and URLs that ``inputs=`` gives for one call."""
    found: list[Any] = []
    for each in inputs:
        given = _call_with_what_it_takes(each, args, kwargs) if callable(each) else each
        if given is not None:
            found += [given] if isinstance(given, str | bytes | os.PathLike) else given
    return [str(each) if hasattr(each, "fs") else os.fsdecode(each) for each in found]


def _call_with_what_it_takes(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``lambda path: ...`` serves a step that has further arguments too."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a built-in function
        return function(*args[:1])
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        args = args[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    return function(*args, **kwargs)
