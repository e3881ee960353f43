import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest
from tests.rigs.parts import need

def test_with_a_part():
    need("smg")

@pytest.mark.gpu
def test_with_a_gpu():
    pytest.skip("there is no GPU")
"""


@pytest.mark.parametrize(("ci", "code", "ending"), [("", 0, "2 skipped"), ("true", 1, "1 failed, 1 skipped")])
def test_a_missing_part_is_named_with_its_remedy_and_fails_only_in_ci(tmp_path, ci, code, ending):
    (tmp_path / "test_suite.py").write_text(SUITE)
    env = {
        "CI": ci,
        "ANVIL_TEST_PARTS": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "tests.rigs.skips", "-o", "markers=gpu"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == code
    assert "smg is missing: scripts/install-parts smg" in done.stdout
    assert ending in done.stdout.splitlines()[-1]
