import ctypes

import hypothesis
import pytest
import torch

from harness import peers

hypothesis.settings.register_profile(
    "serrate",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("serrate")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        type=peers.required,
        help=f"fail, instead of skipping tests, without these: {','.join(peers.REQUIREMENTS)}",
    )


def pytest_runtest_setup(item):
    needs = ["cuda"] if item.get_closest_marker("cuda") else []
    for name in needs + [marker.args[0] for marker in item.iter_markers("peer")]:
        if not peers.is_available(name):
            pytest.skip(peers.why_missing(name))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Fills new tensors with garbage, so that an element that an op does not write shows."""
    torch.manual_seed(0)
    m_perturb = -6  # glibc fills CPU memory, and deterministic mode GPU memory.
    ctypes.CDLL(None).mallopt(m_perturb, 0x5A)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.empty_cache()  # Workers share one GPU.


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.unsanitized)])
def run(request, fresh_compiler):
    """Gives a function as it is, or compiled."""
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, backend="aot_eager", fullgraph=True)
