"""A pytest plugin that lets a long suite run over several sittings."""

import pytest


class Resuming:
    """Lists each test that passes in a file, and leaves out those that the file lists already."""

    def __init__(self, path, writes):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.writes = path, writes
        self.earlier = set(path.read_text().splitlines()) if path.exists() else set()
        self.called = set()

    def pytest_report_header(self):
        return f"{len(self.earlier)} tests passed earlier, and are left out: {self.path}"

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self.earlier])
        items[:] = [item for item in items if item.nodeid not in self.earlier]

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when == "call":
            self.called.add(report.nodeid)
        if report.passed and report.when == "teardown" and report.nodeid in self.called and self.writes:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)

    def pytest_sessionfinish(self, session, exitstatus):
        if self.earlier and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
