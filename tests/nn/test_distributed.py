"""The tables under PyTorch's wrappers for data parallelism."""

import pytest

from harness.support import assert_ranks_succeed


@pytest.mark.unsanitized
def test_two_ranks(device, tmp_path):
    assert_ranks_succeed(2, "tests.nn.two_ranks_probe", tmp_path / "store", device)
