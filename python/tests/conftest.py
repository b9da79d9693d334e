import pytest

pytest_plugins = ["pytester"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device("cuda", 0)


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def place(request):
    """Where a test's arrays lie: None for NumPy, else a PyTorch device."""
    if request.param == "numpy":
        return None
    request.getfixturevalue("gpu" if request.param == "cuda" else "torch")
    return request.param
