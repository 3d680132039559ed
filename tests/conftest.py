from functools import cache

import matplotlib.pyplot as plt
import pytest
import tiny

import patchkit as pk

plt.switch_backend("agg")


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


def pytest_collection_modifyitems(items):
    for item in items:
        if "pretrained" in item.fixturenames:
            item.add_marker(pytest.mark.hub)
