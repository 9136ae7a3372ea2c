"""What some code could do that Python would not report, judged by the names in its text.

The recorder and the profiler ask. The rules are blunt, since a miss is always right.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import translate
from functools import cache

from fsspec import AbstractFileSystem

from dask_hybrid.core.graph.client import current_client
from dask_hybrid.core.hashing.bytecode import HANDLER
from dask_hybrid.core.hashing.distributions import compiled_behind
from dask_hybrid.core.hashing.mentions import Reach

#: By package, the names that show a use; ``*`` is any. Those under "" need no package.
Table = Mapping[str, str]

# Beside these, any compiled package that is not in `_KNOWN`, and any package that requires one.
_NATIVE_READERS: Table = {
    **dict.fromkeys(("ctypes", "_ctypes", "dbm", "linecache", "shelve"), "*"),
    **dict.fromkeys(("sqlite3", "_sqlite3", "h5netcdf", "h5py", "netCDF4", "tables"), "*"),
    **dict.fromkeys(("duckdb", "lmdb", "osgeo", "rasterio", "rioxarray", "soundfile"), "*"),
    "cv2": "imread* imcount VideoCapture FileStorage readNet* *Classifier load*",
    "pandas": "read_parquet read_feather read_orc read_hdf HDFStore",
    "pkgutil": "get_data",
    "pyarrow": "read* open* dataset *File *Dataset *Reader memory_map input_stream *FileSystem",
    "tokenizers": "from_file from_pretrained read_file *BPETokenizer BertWordPiece* train",
    "sentencepiece": "*",
    "torch": "from_file jit",
    "torchvision": "read_* decode_image VideoReader",
    "xarray": "open_dataset open_dataarray open_mfdataset open_datatree load_data*",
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
    "torch": "save",
}
_CHANCE: Table = {
    "": "urandom uuid1 uuid4 SystemRandom",
    "random": "Random",
    "secrets": "*",
    "torch": "seed",
}
_WORKING_DIRECTORY: Table = {"": "getcwd cwd abspath absolute relpath realpath resolve"}
_ANY_VARIABLE: Table = {
    **dict.fromkeys(("decouple", "environs", "getpass", "pydantic_settings"), "*"),
    "pydantic": "BaseSettings",
}
_THREADS = frozenset({"Thread", "ThreadPool", "ThreadPoolExecutor", "submit", "run_in_executor"})
_SYSTEM = ("os", "posix", "genericpath", "posixpath", "pathlib", "uuid")
_FILESYSTEM_READS = re.compile("_?(cat|get|info|exists|is|size|ukey|check|mod|find|glob|du|ls)")


def obstacle(reach: Reach, undeclared: Reach, *, unknown: bool = True) -> str | None:
    """Why the result of this code cannot be stored, as the end of a sentence about the code.

    `unknown` is as in `hidden_reader`.
    """
    if name := _first_use(reach, _SERVICES) or _computes_on_cluster(reach):
        return f"uses {name}, whose answers cannot be checked; do that outside, and pass the value"
    if name := _first_use(reach, _NATIVE_WRITERS):
        return f"uses {name}, and a hit would not write the file; return the data instead"
    if name := hidden_reader(undeclared, unknown=unknown):
        return (
            f"reaches {name}, which looks at files unseen; list them in inputs=, or make the"
            " function a dh.step with inputs=[] if they are all among its arguments"
        )
    return None


def hidden_reader(reach: Reach, *, unknown: bool = True) -> str | None:
    """The name of something that reads or examines files with no sign, if the code reaches one.

    `unknown` says whether a compiled package that is not known counts as one.
    """
    for function in reach.callables:
        owner = getattr(function, "__self__", None)
        # It was looked up before the recording began.
        if isinstance(owner, AbstractFileSystem) and _FILESYSTEM_READS.match(function.__name__):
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


def may_use_pythons_generator(reach: Reach) -> bool:
    innocent = ("numpy", "scipy", "pandas", "PIL", "cv2", "dask", "dask_hybrid", "fsspec", "xarray")
    others = _packages(reach).difference(innocent)
    return "random" in others or not others <= sys.stdlib_module_names


def uses_threads(reach: Reach) -> bool:
    return not _THREADS.isdisjoint(reach.names.union(*_names_held(reach).values()))


def variables_behind(reach: Reach) -> set[str]:
    """The environment variables that it may read without showing it. "" stands for any."""
    held = _names_held(reach)[""]
    if held & {"getenv", "getenvb", "expandvars"} or _first_use(reach, _ANY_VARIABLE):
        return {""}
    return {"HOME"} if _first_use(reach, {"": "expanduser home"}) else set()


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
