"""A program that is exported under FBGEMM's names runs where only FBGEMM is."""

import pytest

from harness.support import assert_succeeds, run_python

pytestmark = pytest.mark.unsanitized

EXPORT = """
import sys, torch, serrate
serrate.install()
from harness.samples import DIFFERENTIABLE, SAMPLES, gradients, with_gradients
from harness.support import assert_same_bits
from serrate._core.public import REPLACED

class Model(torch.nn.Module):
    def forward(self, *args):
        return getattr(torch.ops.fbgemm, name)(*args)

class Unsized(torch.nn.Module):
    def forward(self, *args):
        return getattr(torch.ops.fbgemm, name)(*args[:-1])

for name in [*DIFFERENTIABLE, "jagged_unique_indices", "asynchronous_complete_cumsum"]:
    if name not in REPLACED or REPLACED[name].namespace != "fbgemm":
        continue
    is_sized = name in ("dense_to_jagged", "jagged_index_select", "permute_2D_sparse_data")
    for model in [Model(), *[Unsized()] * is_sized]:
        args = SAMPLES[name](5, "cpu")
        program = torch.export.export(model, args).run_decompositions()
        suffix = "_forward" if name in ("jagged_to_padded_dense", "dense_to_jagged") else ""
        targets = [str(node.target) for node in program.graph.nodes]
        named = [each for each in targets if each.startswith(("fbgemm", "serrate"))]
        assert named == [f"fbgemm.{name}{suffix}.default"], (name, named)
        assert_same_bits(program.module()(*args), model(*args))
        if name in sys.argv[2:] and isinstance(model, Model):
            torch.export.save(program, f"{sys.argv[1]}/{name}.pt2")
            torch.save((args, model(*args)), f"{sys.argv[1]}/{name}.pt")
        if name in DIFFERENTIABLE:
            sources = with_gradients(args)
            assert_same_bits(*(gradients(f(*args), sources) for f in (program.module(), model)))

values, offsets = torch.ones(1), [torch.tensor([0, 1])]
assert torch.ops.fbgemm.jagged_to_padded_dense(values, offsets, [2], -0.0)[0, 1].signbit()
"""
LOAD = """
import sys
sys.modules["serrate"] = None
import torch, fbgemm_gpu
for name in sys.argv[2:]:
    args, expected = torch.load(f"{sys.argv[1]}/{name}.pt")
    program = torch.export.load(f"{sys.argv[1]}/{name}.pt2")
    torch.testing.assert_close(program.module()(*args), expected)
"""
# FBGEMM's CPU build takes the samples of these.
LOADED = (
    "asynchronous_complete_cumsum",
    "batched_dense_vec_jagged_2d_mul",
    "dense_to_jagged",
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
    "jagged_dense_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_index_select",
    "jagged_to_padded_dense",
    "permute_multi_embedding",
    "permute_pooled_embs_auto_grad",
)


def test_a_decomposed_program_names_only_fbgemms_ops(tmp_path):
    without_fbgemm = "import sys; sys.modules['fbgemm_gpu'] = None"
    assert_succeeds(run_python("-c", without_fbgemm + EXPORT, tmp_path))


@pytest.mark.peer("fbgemm")
def test_a_decomposed_program_runs_on_fbgemm_alone(tmp_path):
    assert_succeeds(run_python("-c", EXPORT, tmp_path, *LOADED))
    assert_succeeds(run_python("-c", LOAD, tmp_path, *LOADED))
