"""What stands in for the rest of FBGEMM, beside the real thing. None of this needs `install()`."""

import dataclasses
import enum
import importlib
import inspect
import re

import pytest
import torch

from serrate._switch import fbgemm_codec
from serrate._switch.fbgemm_substitutes import MODULES, UNOFFERED_OPS, TBEStatsReporterConfig
from serrate._switch.unoffered import Placeholder
from serrate._switch.upstreams import UPSTREAMS
from serrate.embedding import SparseType
from tests.support import ROOT, assert_same_bits, raises

SUBSTITUTES = [(path, *each) for path, names in MODULES.items() for each in names.items()]


def hard_floats(device="cpu"):
    """Any bits, so NaN too; every tie of bfloat16 and of float16; and the infinities."""
    anything = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    ties = [
        every.view(dtype).float().view(torch.int32) + half_a_step
        for dtype, half_a_step in ((torch.bfloat16, 2**15), (torch.float16, 2**12))
    ]
    infinities = torch.tensor([torch.inf, -torch.inf])
    return torch.cat([torch.cat([anything, *ties]).view(torch.float32), infinities]).to(device)


def test_the_codec_scales_and_saturates():
    codec = fbgemm_codec.QuantizedCommCodec(SparseType.FP16, loss_scale=4)
    wire = codec.encode(torch.tensor([0.25, -1e9]))
    assert_same_bits(wire, torch.tensor([1, -65504], dtype=codec.quantized_dtype))
    assert_same_bits(codec.decode(wire), torch.tensor([0.25, -16376]))
    with raises("must be torch.float16, got torch.float32", AssertionError):
        codec.decode(wire.float())


def test_the_fp32_codec_ignores_a_loss_scale():
    with pytest.warns(UserWarning, match="ignores loss_scale, got 4"):
        codec = fbgemm_codec.QuantizedCommCodec(SparseType.FP32, loss_scale=4)
    values = hard_floats()
    assert_same_bits([codec.encode(values), codec.decode(values)], [values, values])


@pytest.mark.parametrize("name", ["FP8", "INT8", "MX4"])
def test_other_codecs_raise(name):
    with raises(f"serrate does not offer the {name} codec", NotImplementedError):
        fbgemm_codec.QuantizedCommCodec(SparseType[name])


@pytest.mark.peer("fbgemm")
@pytest.mark.filterwarnings("ignore:the FP32 codec")
@pytest.mark.parametrize("loss_scale", [None, 128, 0.3])
@pytest.mark.parametrize("name", ["FP32", "FP16", "BF16"])
def test_the_codecs_give_fbgemms_bits(name, loss_scale, device):
    from fbgemm_gpu import quantize_comm

    def answers(module):
        codec = module.QuantizedCommCodec(quantize_comm.SparseType[name], loss_scale)
        context = codec.create_context()
        wire = codec.encode(values, context)
        sizes = [codec.padded_size(x, [2, 5], 0, context) for x in (values, values.view(-1, 2))]
        facts = codec.quantized_dtype, codec.calc_quantized_size(7, context), vars(context), sizes
        return (wire, codec.decode(wire, context)), facts

    values = hard_floats(device)
    (ours, our_facts), (theirs, their_facts) = answers(fbgemm_codec), answers(quantize_comm)
    assert_same_bits(ours, theirs)
    assert our_facts == their_facts


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_the_conversions_give_fbgemms_bits(name):
    from fbgemm_gpu import quantize_utils

    def answers(module):
        narrow = getattr(module, f"fp32_to_{name}_with_clamp")(values)
        widen = getattr(module, f"{name}_to_fp32")
        return narrow, widen(narrow), widen(narrow.view(torch.int16))

    values = hard_floats()
    assert_same_bits(answers(fbgemm_codec), answers(quantize_utils))


@pytest.mark.peer("fbgemm")
def test_configs_have_fbgemms_members_and_defaults():
    def members(cls):
        if issubclass(cls, enum.Enum):
            return [(member.name, member.value) for member in cls]
        if dataclasses.is_dataclass(cls):
            return list(vars(cls()).items())
        return [(name, each.default) for name, each in inspect.signature(cls).parameters.items()]

    compared = set()
    for path, name, ours in SUBSTITUTES:
        theirs = getattr(importlib.import_module(path), name, None)
        if isinstance(ours, type) and theirs and not issubclass(ours, Placeholder):
            # We also have what later versions append.
            assert members(ours)[: len(members(theirs))] == members(theirs), name
            compared.add(name)
    assert {"BackendType", "MultiPassPrefetchConfig", "RESParams", "RoundingMode"} < compared


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("suffix", ["_common", "_inference", "_training"])
def test_an_enum_is_under_each_path_that_repeats_it(suffix):
    provided = [*UPSTREAMS[0].modules.items(), *MODULES.items()]
    enums = {
        name
        for _, names in provided
        for name, each in names.items()
        if isinstance(each, enum.EnumMeta)
    }
    path = f"fbgemm_gpu.split_table_batched_embeddings_ops{suffix}"
    ours = {name for each, names in provided if each == path for name in names}
    assert enums & set(vars(importlib.import_module(path))) <= ours


@pytest.mark.peer("fbgemm")
def test_unoffered_ops_have_fbgemms_schemas():
    for feature, schemas in UNOFFERED_OPS.items():
        for schema in schemas:
            op = getattr(torch.ops.fbgemm, schema.partition("(")[0], None)
            if op or feature != "pruning":  # Only a GPU build has those.
                assert str(op.default._schema) == f"fbgemm::{schema}"


def test_a_reporter_raises_only_if_it_is_to_report():
    assert TBEStatsReporterConfig().create_reporter() is None
    with raises("serrate does not offer reports of statistics", NotImplementedError):
        TBEStatsReporterConfig(interval=10).create_reporter()


def test_the_migration_page_names_all_that_the_switch_takes_or_refuses():
    names = set()
    for upstream in UPSTREAMS:
        schemas = [schema for schemas in upstream.unoffered_ops.values() for schema in schemas]
        names.update(upstream.ops, (schema.partition("(")[0] for schema in schemas))
        for path, attributes in (*upstream.modules.items(), *upstream.substitutes.items()):
            names.update(attributes, [path.partition(".")[2]])
        names.update(path.partition(".")[2] for path in upstream.moved)
    page = (ROOT / "docs" / "migration.md").read_text()
    assert names - set(re.findall(r"`([\w.]+)`", page)) == set()
