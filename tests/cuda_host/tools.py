"""Optional tools: a test that lacks one is skipped, except in CI, where it fails."""

import importlib
import os
import shutil

import pytest


def missing(what):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def require_program(name):
    return shutil.which(name) or missing(name)


def require_module(name, package):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(package)
