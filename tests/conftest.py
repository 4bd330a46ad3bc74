import os

import pytest

from harness import Sandbox


@pytest.fixture(autouse=True, scope="session")
def isolate_user_directories(tmp_path_factory):
    os.environ["COMPILEFIX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["COMPILEFIX_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, which is also the working directory."""
    monkeypatch.chdir(tmp_path)
    return Sandbox(tmp_path)
