import os

import pytest

pytest_plugins = ["pytester"]

NO_GPU = "there is no GPU"


def pytest_sessionfinish(session):
    """Where every package was installed, any other skip hides a test that should have run."""
    if not os.environ.get("MOEBIT_SKIP_ONLY_GPU"):
        return
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in terminal.stats.get("skipped", []):
        if not (reason := report.longrepr[-1]).endswith(NO_GPU):
            terminal.write_line(f"\n{report.nodeid} must run. {reason}", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("MOEBIT_REQUIRE_GPU") else pytest.skip)(NO_GPU)
    return torch.device("cuda", 0)


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def place(request):
    """Where a test's arrays lie: None for NumPy, else a PyTorch device."""
    if request.param == "numpy":
        return None
    request.getfixturevalue("gpu" if request.param == "cuda" else "torch")
    return request.param
