"""One rank of a TorchRec job, which trains scenarios and saves what came of each.

It knows nothing of serrate: whoever starts it has switched by then, or has not.
"""

import argparse
import gc
import traceback
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.optim  # Imported after the process group is made, it would hold on to it.
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import (
    DistributedModelParallel,
    TrainPipelineSparseDist,
    comm,
    sharding_plan,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.torchrec import scenarios
from tests.torchrec.clean_exit import assert_gloo_has_stopped
from tests.torchrec.model import TABLES, build_batch, build_model, expanded
from tests.torchrec.scenarios import NUM_STEPS, SAVED_STEPS, SCENARIOS

# Far above the rounding of a gradient, whose sign Adagrad and Adam would otherwise amplify.
EPS = 1e-2
OPTIMIZERS = {
    scenarios.SGD: (torch.optim.SGD, {"lr": 2.0}),
    scenarios.ADAGRAD: (torch.optim.Adagrad, {"lr": 0.05, "eps": EPS}),
    scenarios.ROWWISE: (RowWiseAdagrad, {"lr": 0.05, "eps": EPS}),
    scenarios.ADAM: (torch.optim.Adam, {"lr": 0.05, "eps": EPS}),
}


def optimizer_of(parameters, name=scenarios.ADAGRAD):
    kind, options = OPTIMIZERS[name]
    return KeyedOptimizerWrapper(parameters, lambda each: kind(each, **options))


def fused_tables(scenario, model):
    """Their parameters, by name."""
    shardings = zip(TABLES, scenario.shardings, strict=True)
    endings = tuple(f".{table}.weight" for table, kind in shardings if kind != scenarios.DP)
    return {name: each for name, each in model.named_parameters() if name.endswith(endings)}


def sharders_of(scenario):
    """By the type of module that each shards."""
    fused_params = codecs = None
    if scenario.has_fused_params:
        fused_params = {
            "optimizer": EmbOptimType[scenario.optimizer],
            "learning_rate": OPTIMIZERS[scenario.optimizer][1]["lr"],
            "eps": EPS,
            "stochastic_rounding": False,  # The two libraries draw different noise.
            "uvm_host_mapped": True,
            "prefetch_pipeline": scenario.prefetches,
        }
    if scenario.message_type != "FP32":
        precision = CommType[scenario.message_type]
        rows = {"fp8_quantize_dim": 4} if precision == CommType.FP8 else {}
        codecs = get_qcomm_codecs_registry(QCommsConfig(precision, precision, **rows))
    return {
        sharder.module_type: sharder
        for sharder in (
            *sharding_plan.get_default_sharders(),
            EmbeddingBagCollectionSharder(fused_params, codecs),
            EmbeddingCollectionSharder(fused_params, codecs, scenario.is_deduplicated),
        )
    }


def plan_of(scenario, model, sharders, device):
    plans = {}
    for path, module in model.named_modules():
        sharder = sharders.get(type(module))
        if sharder and not any(path.startswith(f"{outer}.") for outer in plans):
            tables = {name: placer(scenario, name) for name in sharder.shardable_parameters(module)}
            plans[path] = sharding_plan.construct_module_sharding_plan(
                module, tables, sharder, dist.get_world_size(), device_type=device.type
            )
    return ShardingPlan(plans)


def placer(scenario, table):
    number, world_size = list(TABLES).index(table), dist.get_world_size()
    kind = scenario.shardings[number]
    # Out of order, and several to a rank.
    columns = sharding_plan.column_wise([rank % world_size for rank in (1, 0, 0, 1)])
    place = {
        scenarios.DP: sharding_plan.data_parallel(),
        scenarios.TW: sharding_plan.table_wise(rank=(number + 1) % world_size),
        scenarios.RW: sharding_plan.row_wise(),
        scenarios.CW: columns,
        scenarios.TWRW: sharding_plan.table_row_wise(host_index=0),
        scenarios.TWCW: columns,
        scenarios.GRID: sharding_plan.grid_shard(host_indexes=[0]),
    }[kind]
    kernel = "dense" if kind == scenarios.DP else scenario.kernel
    return lambda *args: replace(place(*args), sharding_type=kind, compute_kernel=kernel)


class Sharded:
    """A model under DistributedModelParallel. Each rank has batches of its own."""

    def __init__(self, scenario, device):
        self.scenario, self.device = scenario, device
        model = build_model(scenario, torch.device("meta") if scenario.is_built_on_meta else device)
        if not scenario.has_fused_params:
            kind, options = OPTIMIZERS[scenario.optimizer]
            tables = fused_tables(scenario, model).values()
            apply_optimizer_in_backward(kind, tables, dict(options))
        sharders = sharders_of(scenario)
        plan = None
        if scenario.sharding != "planned":
            plan = plan_of(scenario, model, sharders, device)
        self.model = DistributedModelParallel(model, None, device, plan, list(sharders.values()))
        dense = optimizer_of(dict(in_backward_optimizer_filter(self.model.named_parameters())))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])

    def losses(self, steps):
        batches = (build_batch(self.scenario, step, dist.get_rank()) for step in steps)
        if self.scenario.is_pipelined:
            kind = (
                PrefetchTrainPipelineSparseDist
                if self.scenario.prefetches
                else TrainPipelineSparseDist
            )
            pipeline = kind(self.model, self.optimizer, self.device)
            for _ in steps:
                yield pipeline.progress(batches)[0]
                assert pipeline._pipelined_modules, "the pipeline found no lookup to start early"
            return
        for batch in batches:
            self.optimizer.zero_grad()
            loss, _ = self.model(batch.to(self.device))
            loss.backward()
            self.optimizer.step()
            yield loss.detach()


class Unsharded:
    """A model as it was built, with PyTorch's optimizers. Each rank trains on all batches."""

    def __init__(self, scenario, device):
        self.scenario, self.device = scenario, device
        self.model = build_model(scenario, device).to(device)
        tables = fused_tables(scenario, self.model)
        dense = {name: p for name, p in self.model.named_parameters() if name not in tables}
        optimizers = [optimizer_of(tables, scenario.optimizer)] if tables else []
        self.optimizer = CombinedOptimizer([*optimizers, optimizer_of(dense)])

    def losses(self, steps):
        for step in steps:
            batches = (build_batch(self.scenario, step, r) for r in range(dist.get_world_size()))
            if self.scenario.sharding != "unsharded":  # So this is a twin.
                batches = map(expanded, batches)
            losses = torch.stack([self.model(batch.to(self.device))[0] for batch in batches])
            self.optimizer.zero_grad()
            losses.mean().backward()
            self.optimizer.step()
            yield losses[dist.get_rank()].detach()


def shards(state, prefix=""):
    """This rank's part of each tensor in a nested dict, by its name and where in it that lies."""
    for key, value in state.items():
        if isinstance(value, dict):
            yield from shards(value, f"{prefix}{key}/")
        elif isinstance(value, ShardedTensor):
            for shard in value.local_shards():
                yield (prefix + key, tuple(shard.metadata.shard_offsets)), shard.tensor
        else:
            yield (prefix + key, (0,) * value.dim()), value


def initialise(trainer):
    """To the same weights, however they are sharded."""
    torch.manual_seed(0)
    whole = dict(build_model(trainer.scenario, torch.device("cpu")).named_parameters())
    for (name, corner), shard in shards(trainer.model.state_dict()):
        if name in whole:
            shard.copy_(scenarios.part_of(whole[name].detach(), corner, shard.shape))


def train(trainer, steps):
    losses, result = trainer.losses(steps), []
    for step in steps:
        for group in trainer.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * 0.8**step
        result.append(next(losses))
    return result


def state_of(trainer):
    return {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}


def copy_of(state):
    """Without the step counts, which FBGEMM's checkpoints lack."""
    wanted = ((key, shard) for key, shard in shards(state) if "fused_step_counts" not in key[0])
    return {key: shard.detach().to("cpu", copy=True) for key, shard in wanted}


def resume(trainer, checkpoint):
    dcp.load(state := state_of(trainer), checkpoint_id=checkpoint)
    trainer.model.load_state_dict(state["model"])
    trainer.optimizer.load_state_dict(state["optimizer"])


def run_task(task, options):
    scenario = SCENARIOS[task.removesuffix(scenarios.TWIN)]
    is_sharded = task in SCENARIOS and scenario.sharding != "unsharded"
    trainer = (Sharded if is_sharded else Unsharded)(scenario, options.device)
    if options.resume:
        resume(trainer, options.resume / task)
    else:
        initialise(trainer)
    start = copy_of(state_of(trainer))

    with torch.autograd.profiler.profile() as profile:
        if options.resume:
            losses = train(trainer, range(SAVED_STEPS, NUM_STEPS))
        elif is_sharded and scenario.is_saved:
            losses = train(trainer, range(SAVED_STEPS))
            dcp.save(state_of(trainer), checkpoint_id=options.folder / task)
            losses += train(trainer, range(SAVED_STEPS, NUM_STEPS))
        else:
            losses = train(trainer, range(NUM_STEPS))
    # Alone, since the model's state_dict would flush a cache for it.
    of_optimizer = copy_of({"optimizer": trainer.optimizer.state_dict()})
    names = {event.name() for event in profile.kineto_results.events()}
    return {
        "losses": torch.stack(losses).cpu(),
        "start": start,
        "end": copy_of(state_of(trainer)) | of_optimizer,
        "ops": sorted(name for name in names if name.startswith(("fbgemm::", "serrate::"))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("rank", type=int)
    parser.add_argument("world_size", type=int)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--resume", type=Path, help="the folder of an earlier job")
    options = parser.parse_args()
    dist.init_process_group(
        "nccl" if options.device.type == "cuda" else "gloo",
        f"file://{options.folder / 'store'}",
        timedelta(minutes=3),
        options.world_size,
        options.rank,
    )
    for task in options.tasks:
        print(f"training {task}", flush=True)
        try:
            outcome = run_task(task, options)
        except Exception:
            # Other ranks would be left in the middle of this task.
            if options.world_size > 1:
                raise
            outcome = {"error": traceback.format_exc()}
        torch.save(outcome, options.folder / f"{task}.{options.rank}.pt")
    comm._INTRA_PG = comm._CROSS_PG = None  # TorchRec never lets go of the groups that it makes.
    gc.collect()
    dist.destroy_process_group()
    assert_gloo_has_stopped()
