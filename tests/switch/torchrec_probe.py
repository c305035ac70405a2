"""The subprocesses of `test_torchrec.py`. The argument names the function to run."""

import copy
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

import serrate
from harness.support import HAS_TORCHSCRIPT, assert_same_bits, raises
from serrate import embedding

SPLIT = "SplitTableBatchedEmbeddingBagsCodegen"
DENSE = "DenseTableBatchedEmbeddingBagsCodegen"


def without_fbgemm():
    sys.modules["fbgemm_gpu"] = None
    serrate.install()
    assert_every_module_imports()
    assert_every_op_exists()
    assert_every_import_path_exists()
    assert_torchrec_has_our_modules()
    assert_configs_work()
    assert_unoffered_features_raise()
    assert_jagged_tensors_script()


def with_fbgemm():
    serrate.install()
    assert_every_module_imports()
    assert_every_op_exists()
    assert_torchrec_has_our_modules()
    assert_jagged_tensors_script()

    from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
    from fbgemm_gpu.tbe import config, monitoring
    from torchrec.distributed import fbgemm_qcomm_codec

    # The paths of a newer FBGEMM lead to this one's own types.
    assert config.PoolingMode is PoolingMode is not embedding.PoolingMode
    for theirs in (monitoring.TBEStatsReporterConfig, fbgemm_qcomm_codec.FbgemmQuantizedCommCodec):
        assert theirs.__module__.startswith("fbgemm_gpu.")
    identities, _ = torch.ops.fbgemm.create_zch_buffer(4, device=torch.device("cpu"))
    assert identities.flatten().tolist() == [-1] * 4


def after_torchrec():
    model, built_early = bags(), fused_bags()
    quantised_before = quantised(model)(features()).values()
    with pytest.warns(UserWarning, match=f"came too late for a {SPLIT} that is already built"):
        serrate.install()
    assert table_of(built_early).__module__.startswith("fbgemm_gpu.")
    assert_torchrec_has_our_modules()

    assert_same_bits(quantised(model)(features()).values(), quantised_before)
    # A bag has two rows, each within a step of 8 bits across less than 1.
    torch.testing.assert_close(quantised_before, model(features()).values(), atol=0.01, rtol=0)


def sources():
    """The text of each of TorchRec's modules, by name."""
    root = Path(importlib.import_module("torchrec").__file__).parents[1]
    for path in sorted((root / "torchrec").rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        yield name.removesuffix(".__init__"), path.read_text()


def assert_every_module_imports():
    """But for those that need something other than FBGEMM."""
    for name, _ in sources():
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name.startswith("fbgemm"):
                raise
        except (AttributeError, RuntimeError) as error:
            if not re.search("dispatch key: TPU|'torch.jit' has no attribute", str(error)):
                raise
    assert sum(name.startswith("torchrec.") for name in sys.modules) > 200


def assert_every_op_exists():
    """Also those of the modules that do not import here."""
    text = "\n".join(text for _, text in sources())
    ops = set(re.findall(r"torch\.ops\.fbgemm\.(\w+)", text))
    assert len(ops) > 30
    missing = [name for name in ops if not hasattr(torch.ops.fbgemm, name)]
    assert not missing, missing


def assert_every_import_path_exists():
    """Those of all the versions of FBGEMM that TorchRec tries."""
    text = "\n".join(text for _, text in sources())
    imports = set(re.findall(r"from fbgemm_gpu\S* import (?:\([^)]*\)|.*)", text))
    assert len(imports) > 20
    for statement in imports:
        exec(statement, {})


def assert_torchrec_has_our_modules():
    assert type(table_of(fused_bags())) is getattr(embedding, SPLIT)
    names = SPLIT, DENSE, "PermutePooledEmbeddings", "PermutePooledEmbeddingsSplit"
    modules = [module for name, module in sys.modules.items() if name.startswith("torchrec.")]
    for name in names:
        (cls,) = {vars(module)[name] for module in modules if name in vars(module)}
        assert cls.__module__.startswith("serrate."), name


def assert_configs_work():
    from fbgemm_gpu.runtime_monitor import TBEStatsReporterConfig
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import MultiPassPrefetchConfig
    from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs
    from torchrec.distributed.types import CacheParams, KeyValueParams

    prefetching = CacheParams(multipass_prefetch_config=MultiPassPrefetchConfig(num_passes=3))
    reporting = KeyValueParams(stats_reporter_config=TBEStatsReporterConfig())
    assert len({prefetching, reporting, CacheParams(), KeyValueParams()}) == 4

    codecs = get_qcomm_codecs(QCommsConfig(CommType.FP16, CommType.BF16, backward_loss_scale=4))
    assert_same_bits(codecs.forward.encode(torch.tensor([1e9])), torch.tensor([65504.0]).half())
    assert_same_bits(codecs.backward.encode(torch.ones(1)), torch.tensor([4.0]).bfloat16())


def assert_unoffered_features_raise():
    from torchrec.distributed import batched_embedding_kernel as kernels

    ids = torch.arange(2)
    uses = [
        ("SSD and key-value tables", lambda: kernels.SSDTableBatchedEmbeddingBags([(4, 4)])),
        ("pruning in training", lambda: torch.ops.fbgemm.init_address_lookup(ids, ids, ids)),
    ]
    for feature, use in uses:
        with raises(f"serrate does not offer {feature}", NotImplementedError):
            use()
    assert not isinstance(ids, kernels.PartiallyMaterializedTensor)

    if HAS_TORCHSCRIPT:
        source = (
            "def prune(x):\n  return torch.ops.fbgemm.prune_embedding_tables(1, 1, x, x, x, x)\n"
        )
        scripted = torch.jit.CompilationUnit(source)
        with raises("serrate does not offer pruning in training"):
            scripted.prune(ids)


def assert_jagged_tensors_script():
    """That compiles every method of KeyedJaggedTensor, and so needs the schema of each op."""
    if HAS_TORCHSCRIPT:
        model = bags()
        assert_same_bits(torch.jit.script(model)(features()).values(), model(features()).values())


def configs():
    from torchrec import EmbeddingBagConfig

    return [EmbeddingBagConfig(name="t", embedding_dim=8, num_embeddings=10, feature_names=["f"])]


def bags():
    from torchrec import EmbeddingBagCollection

    return EmbeddingBagCollection(configs())


def fused_bags():
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    return FusedEmbeddingBagCollection(configs(), torch.optim.SGD, {"lr": 0.1})


def table_of(model):
    return model._emb_modules[0]._emb_module


def quantised(model):
    from torchrec.inference.modules import quantize_inference_model

    return quantize_inference_model(torch.nn.Sequential(copy.deepcopy(model)))


def features():
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(["f"], torch.tensor([1, 9, 4]), lengths=torch.tensor([2, 0, 1]))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
