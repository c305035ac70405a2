"""Unmodified TorchRec serves quantised models on serrate, and exchanges them with FBGEMM."""

import pytest

from harness import peers
from harness.support import run_training

pytestmark = [pytest.mark.peer("torchrec"), pytest.mark.unsanitized]


def test_torchrec_quantises_shards_traces_and_exports(device, tmp_path):
    libraries = ["absent", "FBGEMM", "switched"] if peers.is_installed("fbgemm") else ["absent"]
    for library in libraries:
        run_training("-m", "tests.torchrec.serving_probe", library, device, tmp_path)
    assert len([*tmp_path.iterdir()]) == 4 * len(libraries)
