import os
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import dask.config
import fsspec
import pytest
import yaml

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
        dh.HybridScheduler()


def test_a_misspelt_key_is_named_with_the_nearest_one():
    message = "hybrid.cache.maxsize is not a setting. Did you mean hybrid.cache.max-size"
    with dask.config.set({"hybrid.cache.maxsize": 1}), pytest.raises(ValueError, match=message):
        dh.HybridScheduler()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hybrid:\n  cache.max-size: 1 GB", "put `max-size:` on a line of its own"),
        ("hybrid.cache.max-size: 1 GB", "Nest each setting under `hybrid:`"),
        ("dask-hybrid:\n  history: false", "Nest each setting under `hybrid:`"),
        ("hybrid:\n  max-size: 1 GB", "Did you mean hybrid.cache.max-size"),
        ("hybrid:\n  cache:\n    maxsize: 1 GB", "Did you mean hybrid.cache.max-size"),
        ("hybrid:\n  cache: 1 GB", "hybrid.cache is '1 GB'; it is a section, of: directory"),
        ("hybrid: false", "hybrid is False; it is a section"),
    ],
)
def test_a_line_of_yaml_that_nothing_would_read_is_refused(text, message):
    with (
        mock.patch.dict(dask.config.config, yaml.safe_load(text)),
        pytest.raises(ValueError, match=message),
    ):
        fsspec.filesystem("ssdcache", target_protocol="file", skip_instance_cache=True)


def test_a_value_in_the_place_of_a_section_outlasts_the_defaults(tmp_path):
    (tmp_path / "hybrid.yaml").write_text("hybrid:\n  optimizer: false\n  cache:\n")
    program = "import dask; from dask_hybrid.core import config; config.check()"
    environment = os.environ | {"DASK_CONFIG": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"hybrid.optimizer is False; it is a section, of: reorder" in run.stderr


def test_an_endless_duration_is_one_that_a_lock_can_wait_for():
    with dask.config.set({"hybrid.optimizer.profile-budget": float("inf")}):
        assert 1e8 < config.get("optimizer.profile-budget") < threading.TIMEOUT_MAX / 2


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
