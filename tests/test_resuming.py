"""`make test-full` goes on where it stopped."""

import sys

from tests.support.commands import ROOT, call

CONFTEST = """
from tests.support.resuming import Resuming
def pytest_configure(config):
    config.pluginmanager.register(Resuming(config.rootpath / "passed", writes=True))
"""
CASES = """
import os, pytest
@pytest.fixture
def untidy():
    yield
    assert os.path.exists("mended")
def test_passes(): pass
def test_fails(): assert os.path.exists("mended")
def test_fails_afterwards(untidy): pass
"""


def test_only_what_has_not_passed_is_run_again(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_cases.py").write_text(CASES)

    def sitting():
        variables = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = call(sys.executable, "-m", "pytest", "-q", "--color=no", cwd=tmp_path, **variables)
        return result.returncode, result.stdout.splitlines()[-1].partition(" in ")[0]

    assert sitting() == (1, "1 failed, 2 passed, 1 error")
    (tmp_path / "mended").touch()
    assert sitting() == (0, "2 passed, 1 deselected")
    assert sitting() == (0, "3 deselected")
