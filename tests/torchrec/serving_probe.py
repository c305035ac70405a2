"""Quantises, shards, traces and exports with unmodified TorchRec, on one library.

It saves each model's `state_dict` and answers, and checks those that the other library has saved.
"""

import copy
import io
import sys
from pathlib import Path

import torch

library, device, folder = sys.argv[1], torch.device(sys.argv[2]), Path(sys.argv[3])
if library == "absent":
    sys.modules["fbgemm_gpu"] = None
if library != "FBGEMM":
    import serrate

    serrate.install()

import torchrec
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.pt2.utils import deregister_fake_classes, register_fake_classes

KEYS, LEAF = ["f0", "f1", "f2"], "IntNBitTableBatchedEmbeddingBagsCodegen"


class Model(torch.nn.Module):
    def __init__(self, is_pooled):
        super().__init__()
        config, collection = (
            (torchrec.EmbeddingBagConfig, torchrec.EmbeddingBagCollection)
            if is_pooled
            else (torchrec.EmbeddingConfig, torchrec.EmbeddingCollection)
        )
        tables = [
            config(num_embeddings=50, embedding_dim=256, name=f"t{number}", feature_names=names)
            for number, names in enumerate((KEYS[:2], KEYS[2:]))
        ]
        self.is_pooled, self.sparse = is_pooled, collection(tables=tables, device=device)

    def forward(self, ids, lengths):
        results = self.sparse(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths))
        if self.is_pooled:
            return results.values()
        return torch.cat([results[key].values() for key in KEYS])


def batch_of(size):
    lengths = torch.randint(4, (len(KEYS) * size,), dtype=torch.int32)
    return torch.randint(50, (int(lengths.sum()),), dtype=torch.int32).to(device), lengths.to(
        device
    )


def assert_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual.cpu().float(), expected.cpu(), atol=tolerance, rtol=0)


def bytes_of(state):
    return {name: getattr(each, "elem", each) for name, each in state.items()}


def sharded(model, world_size, sharding):
    set_propogate_device(True)
    constraints = {name: ParameterConstraints([sharding]) for name in ("t0", "t1")}
    result, _ = shard_quant_model(
        copy.deepcopy(model),
        world_size,
        device.type,
        device.type,
        constraints=constraints,
        ddr_cap=2**32,
    )
    rows = model.state_dict()
    for name, target in result.state_dict().items():
        table, _, part = name.rpartition(".weight")
        if not table.endswith(("t0", "t1")):
            continue
        ranges, codes = rows[f"{table}.weight"][:, :260].split([4, 256], 1)
        scales, biases = ranges.contiguous().view(torch.float16).split(1, 1)
        source = {"": codes, "_qscale": scales, "_qbias": biases}[part]
        if not hasattr(target, "local_shards"):
            target.copy_(source)
            continue
        for shard in target.local_shards():
            (row, _), (count, _) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            shard.tensor.copy_(source[row : row + count])
    return result


def check_programs(model, batch, answer):
    for leaves in ([], [LEAF]):
        traced = symbolic_trace(model, leaf_modules=leaves)
        assert_close(traced(*batch), answer, 0)
        if hasattr(torch.jit, "script"):
            torch.jit.save(torch.jit.script(traced), file := io.BytesIO())
            assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*batch), answer, 0)


def serve(is_pooled, dtype):
    torch.manual_seed(0)
    floats, batch = Model(is_pooled), batch_of(7)
    model = quantize_inference_model(copy.deepcopy(floats), quantization_dtype=dtype)
    answer = model(*batch)
    # A bag has up to three rows, each within half a step across 0.3.
    assert_close(answer, floats(*batch).detach(), 0.5 / (255 if dtype == torch.int8 else 15))

    name = f"{is_pooled} {dtype}"
    torch.save((model.state_dict(), batch, answer), folder / f"{library} {name}")
    for path in folder.glob(f"* {name}"):
        state, their_batch, their_answer = torch.load(path, weights_only=False)
        torch.testing.assert_close(bytes_of(state), bytes_of(model.state_dict()), rtol=0, atol=0)
        other = quantize_inference_model(Model(is_pooled), quantization_dtype=dtype)
        other.load_state_dict(state)
        assert_close(other(*their_batch), their_answer)
    return model, batch, answer


for is_pooled in (True, False):
    serve(is_pooled, torch.quint4x2)
    model, batch, answer = serve(is_pooled, torch.int8)
    if library == "FBGEMM":
        continue
    check_programs(model, batch, answer)
    for world_size, sharding in [(1, "table_wise"), (2, "table_wise"), (2, "row_wise")][
        : 3 if device.type == "cpu" else 1
    ]:
        divided = sharded(model, world_size, sharding)
        assert_close(divided(*batch), answer, 1e-6)
    check_programs(divided, batch, divided(*batch))
    if is_pooled:
        register_fake_classes()
        assert_close(torch.export.export(model, batch, strict=False).module()(*batch), answer, 0)
        deregister_fake_classes()
