import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import dask.config
import pytest

import dask_hybrid as dh
from dask_hybrid.core import config


@pytest.mark.parametrize(
    ("key", "spelling", "value"),
    [
        ("cache.max-size", "10 GB", 10**10),
        ("cache.max-size", " 1.5gib ", 3 * 2**29),
        ("cache.max-size", 2e9, 2 * 10**9),
        ("cache.timeout", "2 minutes", 120),
        ("cache.timeout", timedelta(seconds=3), 3),
        ("cache.check", "Always", "always"),
        ("cache.check", "5m", 300),
        ("cache.connections", "8", 8),
        ("history", "off", False),
        ("directory", Path("/data/x"), Path("/data/x")),
        ("directory", "~/x", Path.home() / "x"),
        ("scheduler.plain", "GPU", "gpu"),
    ],
)
def test_ordinary_spellings_work(key, spelling, value):
    with dask.config.set({f"hybrid.{key}": spelling}):
        assert config.get(key) == value


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cache.max-size", "GB"),
        ("cache.max-size", "10 potatoes"),
        ("cache.max-size", -1),
        ("cache.max-size", True),
        ("cache.max-size", float("inf")),
        ("cache.timeout", ""),
        ("cache.connections", 0),
        ("cache.retries", 1.5),
        ("history", "maybe"),
        ("directory", 3),
    ],
)
def test_a_bad_value_is_named_with_what_it_should_be(key, value):
    message = f"hybrid.{key} is .*; it must be"
    with dask.config.set({f"hybrid.{key}": value}), pytest.raises(ValueError, match=message):
        config.check()


def test_a_misspelt_key_is_named_with_the_nearest_one():
    message = "hybrid.cache.maxsize is not a setting. Did you mean hybrid.cache.max-size"
    with dask.config.set({"hybrid.cache.maxsize": 1}), pytest.raises(ValueError, match=message):
        config.check()


def test_defaults_hold_when_dask_has_lost_them():
    with dask.config.set({"hybrid": {}}):
        assert config.get("scheduler.queue") == "tqdp"


def test_the_shortcut_without_dask_agrees_with_dask():
    with dask.config.set({"hybrid": {}}):
        for key, value in config._CACHE_DEFAULTS.items():
            assert config.get(key) == (value and config.get(key, value))
    named = {os.environ.get("DASK_CONFIG"), os.environ.get("DASK_ROOT_CONFIG")}
    assert set(dask.config.paths) - named <= set(config._dask_folders())


@pytest.mark.parametrize("source", ["environment", "file", "nowhere"])
def test_a_program_that_never_imports_dask_still_gets_its_settings(source, tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("DASK_")}
    environment["HOME"] = str(tmp_path)
    if source == "environment":
        environment["DASK_HYBRID__CACHE__RETRIES"] = "9"
    elif source == "file":
        (tmp_path / ".config/dask").mkdir(parents=True)
        (tmp_path / ".config/dask/any.yaml").write_text("hybrid:\r\n  cache:\r\n    retries: 9\r\n")
    program = "from dask_hybrid.core import config; print(config.get('cache.retries'))"
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert int(printed) == (5 if source == "nowhere" else 9)


def test_every_public_name_loads():
    assert all(callable(getattr(dh, name)) for name in dh.__all__)
