import functools
import logging
import os
import sys

import pytest

import attnkit
import models

# Where these are installed, transformers sends even CPU tensors to their GPU kernels.
sys.modules.update(fla=None, causal_conv1d=None)


@functools.cache
def has_gpu():
    return "cuda:0" in attnkit.devices()


@pytest.fixture
def gpu():
    if not has_gpu():
        if os.environ.get("ATTNKIT_REQUIRE_GPU") == "1":
            pytest.fail("ATTNKIT_REQUIRE_GPU=1, but attnkit finds no usable GPU")
        pytest.skip("no GPU")
    return "cuda"


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else request.param


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else request.param


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """Gives the seeded model of a family, which is built and saved once."""
    return functools.cache(lambda family: models.Saved(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(params=models.FAMILIES)
def model(request, saved_model):
    return saved_model(request.param)


@pytest.fixture
def gdn(saved_model):
    return saved_model("qwen3_next")


@pytest.fixture(params=["inkling_global", "inkling_local"])
def inkling(request, saved_model):
    return saved_model(request.param)


@pytest.fixture
def kda(saved_model):
    return saved_model("kimi_linear")


@pytest.fixture
def vllm_log():
    """A filter, because vLLM drops the handlers of its loggers when an engine starts."""
    messages = []
    logger = logging.getLogger("vllm.attnkit")
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    yield messages
    logger.filters.clear()
