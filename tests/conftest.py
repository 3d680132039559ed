import gc
import os
from functools import cache

os.environ.pop("TQDM_DISABLE", None)  # tqdm reads it on import, and a test looks at the progress bar

import matplotlib.pyplot as plt
import pytest
import tiny
import torch

import patchkit as pk

plt.switch_backend("agg")
# Workers, and the processes that they start, share the cores.
torch.set_num_threads(max(torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1))
os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def model():
    """A fresh tiny Llama, which a test may change."""
    return tiny.build("llama")


@pytest.fixture(scope="session")
def pretrained():
    return cache(pk.load)


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("openai-community/gpt2")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks through all of torch and transformers


def pytest_collection_modifyitems(items):
    for item in items:
        if "pretrained" in item.fixturenames:
            item.add_marker(pytest.mark.hub)
