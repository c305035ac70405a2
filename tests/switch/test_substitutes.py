"""What stands in for the rest of FBGEMM, beside the real thing. None of this needs `install()`."""

import dataclasses
import enum
import importlib
import inspect
import re

import pytest
import torch

from harness import migration_table, peers
from harness.support import ROOT, assert_same_bits, raises
from serrate._switch import UPSTREAMS
from serrate._switch.fbgemm import codec as fbgemm_codec
from serrate._switch.fbgemm.options import TBEStatsReporterConfig
from serrate._switch.fbgemm.substitutes import MODULES, UNOFFERED_OPS, VERSION
from serrate._switch.unoffered import Placeholder
from serrate.embedding import ComputeDevice, EmbeddingLocation, PoolingMode, SparseType

SUBSTITUTES = [(path, *each) for path, names in MODULES.items() for each in names.items()]


def is_the_release_that_we_follow():
    return VERSION.startswith("{}.{}.".format(*peers.fbgemm_release()))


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


@pytest.mark.parametrize(
    ("name", "row_dim", "size", "error"),
    [("INT8", None, 40, 2**-8), ("FP8", 32, 40, 2**-4), ("MX4", None, 17, 2**-2)],
)
def test_a_narrow_codec_keeps_its_size_and_error(name, row_dim, size, error, device):
    codec = fbgemm_codec.QuantizedCommCodec(SparseType[name], row_dim=row_dim)
    values, context = torch.randn(7, 32, device=device), codec.create_context()
    wire = codec.encode(values.flatten(), context)
    assert len(wire) == codec.calc_quantized_size(values.numel(), context) == 7 * size
    errors = codec.decode(wire, context).view_as(values) - values
    assert (errors.abs() <= 1.01 * error * values.abs().amax(1, True)).all()


def test_the_fp8_codec_warns_that_it_clips_without_rows():
    with pytest.warns(UserWarning, match="Set fp8_quantize_dim"):
        codec = fbgemm_codec.QuantizedCommCodec(SparseType.FP8)
    assert codec.decode(codec.encode(torch.tensor([0.5, -3]))).tolist() == [0.5, -0.9375]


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
            return [cls.__dataclass_params__.frozen, *dataclasses.asdict(cls()).items()]
        return [(name, each.default) for name, each in inspect.signature(cls).parameters.items()]

    compared = set()
    for path, name, ours in SUBSTITUTES:
        if is_the_release_that_we_follow():
            theirs = getattr(importlib.import_module(path), name)
        elif path in UPSTREAMS[0].moved:
            continue
        else:
            theirs = getattr(importlib.import_module(path), name, None)
        if isinstance(ours, type) and theirs and not issubclass(ours, Placeholder):
            # An older release lacks what later ones append.
            end = None if is_the_release_that_we_follow() else len(members(theirs))
            assert members(ours)[:end] == members(theirs), name
            compared.add(name)
    assert {"BackendType", "CowClipDefinition", "RESParams", "RoundingMode"} < compared
    assert {"CounterBasedRegularizationDefinition", "MultiPassPrefetchConfig"} < compared


def test_enums_read_their_names_in_lower_case():
    assert EmbeddingLocation.from_str("managed_caching") is EmbeddingLocation.MANAGED_CACHING
    assert [PoolingMode.from_str(name).do_pooling() for name in ("sum", "none")] == [True, False]
    with raises("PoolingMode must be one of ['sum', 'mean', 'none'], got 'max'", ValueError):
        PoolingMode.from_str("max")


def test_enums_choose_a_place_for_a_table():
    choose, cpu, gpu = EmbeddingLocation.from_device_and_clf, *map(torch.device, ("cpu", "cuda"))
    names = [choose(*case).name for case in ((cpu, 0.5), (gpu, 0), (gpu, 0.5), (gpu, 1))]
    assert names == ["HOST", "MANAGED", "MANAGED_CACHING", "DEVICE"]
    with raises("cache_load_factor must be from 0 to 1, got 2", ValueError):
        choose(gpu, 2)
    assert ComputeDevice.get_available().name == ("CUDA" if torch.cuda.is_available() else "CPU")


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
            if op or feature != "pruning in training":  # Only a GPU build has those.
                assert str(op.default._schema) == f"fbgemm::{schema}"


def test_a_reporter_raises_only_if_it_is_to_report():
    assert TBEStatsReporterConfig().create_reporter() is None
    with raises("serrate does not offer reports of statistics", NotImplementedError):
        TBEStatsReporterConfig(interval=10).create_reporter()


def test_the_migration_page_has_the_table_that_the_ops_declare():
    page = migration_table.PAGE.read_text()
    assert migration_table.with_current_table(page) == page, "run: make tables"
    assert migration_table.with_current_table(page.replace("`offsets_range`", "")) == page


def test_the_migration_page_names_all_that_the_switch_takes_or_refuses():
    names = set()
    for upstream in UPSTREAMS:
        schemas = [schema for schemas in upstream.unoffered_ops.values() for schema in schemas]
        names.update(upstream.ops, (schema.partition("(")[0] for schema in schemas))
        for path, attributes in (*upstream.modules.items(), *upstream.substitutes.items()):
            names.update(attributes, [path.partition(".")[2]])
        names.update(path.partition(".")[2] for path in upstream.moved)
    page = (ROOT / "docs" / "guide" / "migration.md").read_text()
    # The package's own path is empty.
    assert names - set(re.findall(r"`([\w.]+)`", page)) == {""}
