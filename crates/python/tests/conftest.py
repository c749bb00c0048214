import importlib.util

import numpy as np
import pytest
import warpcell
from harness import NumPy, Torch


def pytest_addoption(parser):
    parser.addoption("--require", default="", help="fail, not skip, without these: torch,transformers,cuda")
    parser.addoption("--layers", help="a file from bench/smollm.py, to use in place of running the model")


@pytest.fixture(scope="session")
def need(pytestconfig):
    """Skips the test unless the named package, or for "cuda" a GPU, is there."""

    def check(name):
        if name == "cuda":
            present, reason = check("torch").cuda.is_available(), "PyTorch sees no GPU"
        else:
            present, reason = importlib.util.find_spec(name) is not None, f"{name} is not installed"
        if not present:
            (pytest.fail if name in pytestconfig.getoption("require").split(",") else pytest.skip)(reason)
        return importlib.import_module("torch" if name == "cuda" else name)

    return check


def _backend(name, need):
    if name == "numpy":
        yield NumPy()
        return
    torch = need("cuda" if name == "cuda" else "torch")
    yield Torch(torch, name)
    if name == "cuda":
        torch.cuda.synchronize()
        warpcell.check_faults()


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def backend(request, need):
    yield from _backend(request.param, need)


@pytest.fixture(params=["cpu", "cuda"])
def pytorch(request, need):
    yield from _backend(request.param, need)


@pytest.fixture
def gpu(need):
    yield from _backend("cuda", need)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
