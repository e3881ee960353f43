import os

import pytest

from tests.authoring.importing.importer import Importer


@pytest.fixture
def importer(tmp_path, monkeypatch):
    """In a folder named `stack`, and a shell with nothing set but PATH and HOME."""
    for name in set(os.environ) - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", "/home/operator")
    (tmp_path / "stack").mkdir()
    monkeypatch.chdir(tmp_path / "stack")
    return Importer(tmp_path / "stack", monkeypatch)
