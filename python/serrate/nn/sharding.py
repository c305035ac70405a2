"""Divides keyed tables among ranks by id. TorchRec exchanges the ids, the rows and the gradients.

Pass `EmbeddingTablesSharder()` among the `sharders` of TorchRec's `DistributedModelParallel`.
Without FBGEMM, call `serrate.install()` before importing this module.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchrec.distributed import dist_data, types
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from serrate import ops
from serrate.nn import _inputs
from serrate.nn._inputs import Bags
from serrate.nn._keyed.ranks import ManyRanks
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._lookup import Ids
from serrate.nn._result import Embeddings, assembled
from serrate.nn._tables import EmbeddingTables

__all__ = ["EmbeddingTablesSharder", "ShardedEmbeddingTables"]


@dataclass
class _Context(Multistreamable):  # type: ignore[misc]
    """What a call keeps between the exchange of its ids and that of its rows."""

    features: list[Bags] = field(default_factory=list)
    #: TorchRec notes the sizes of each sharded lookup's exchange in these.
    sharding_contexts: list[SequenceShardingContext] = field(default_factory=list)

    def record_stream(self, stream: torch.Stream) -> None:
        tensors = [each for bags in self.features for each in bags if isinstance(each, Tensor)]
        for each in (*tensors, *self.sharding_contexts):
            each.record_stream(stream)


class ShardedEmbeddingTables(EmbeddingTables, types.ShardedModule):  # type: ignore[misc]
    """An `EmbeddingTables` whose keyed tables have only this rank's ids.

    Its plain tables are whole on every rank, and DDP keeps them equal. All ranks must call its
    methods together. Sizes count the rows of all ranks, but `ids` and the result of `evict` are
    this rank's own.
    """

    def __init__(self, module: EmbeddingTables, group: Any, device: torch.device) -> None:
        types.ShardedModule.__init__(self)
        self._features, self._names = module._features, module._names
        self._output_dtype, self._ranks = module._output_dtype, ManyRanks(group)
        for name, table in module.named_children():
            if isinstance(table, KeyedWeight):
                self._ranks.divide(table, device)
            elif not table.weight.is_meta:
                table.to(device)
            self.add_module(name, table)
        self.training = module.training
        self._start()

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return EmbeddingTables

    def sharded_parameter_names(self, prefix: str = "") -> Iterator[str]:
        for number in self._engine.keyed:
            yield f"{prefix}{'.' * bool(prefix)}{self._names[number]}.weight"

    def create_context(self) -> _Context:
        return _Context()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: Any) -> Embeddings:
        return types.ShardedModule.forward(self, inputs)

    def input_dist(self, ctx: _Context, inputs: Any) -> Any:
        weights, groups = self._plan()
        ctx.features, exchanges = (
            _inputs.features_of(self._features, self._engine.readers, inputs, weights[0].device),
            [],
        )
        for number, group in enumerate(groups):
            if self._is_sharded(group):
                routed, positions = self._by_owner(number, [ctx.features[each] for each in group])
                splits = [len(group)] * self._ranks.size
                exchanges.append(dist_data.KJTAllToAll(self._ranks.group, splits)(routed))
                ctx.sharding_contexts.append(
                    SequenceShardingContext(unbucketize_permute_tensor=positions)
                )
        return KJTListSplitsAwaitable(exchanges, ctx)

    def compute(self, ctx: _Context, dist_input: Any) -> list[Tensor]:
        weights, groups = self._plan()
        (dims, dtype), outputs = self._widths_and_dtype(weights), []
        received = zip(dist_input, ctx.sharding_contexts, strict=True)
        for number, group in enumerate(groups):
            if not self._is_sharded(group):
                outputs.append(self._output_of(number, group, ctx.features, weights, dims, dtype))
                continue
            batch, context = next(received)
            context.lengths_after_input_dist = batch.lengths().view(len(group), batch.stride())
            ids = Ids([batch.values()], [batch.offsets()], [], batch.stride())
            # The ranks' parts of a bag are added before they are rounded.
            own = torch.float32 if self._is_pooled(group) else dtype
            factors, counts = batch.weights_or_none(), batch.length_per_key()
            outputs.append(self._look_up(number, weights, ids, factors, (), own, counts))
        return outputs

    def output_dist(self, ctx: _Context, output: list[Tensor]) -> Embeddings:
        groups, contexts = self._engine.groups, iter(ctx.sharding_contexts)
        dims, dtype = self._widths_and_dtype(self._weights())
        exchanges = [
            self._send_back(group, rows, next(contexts))
            if self._is_sharded(group)
            else types.NoWait(rows)
            for group, rows in zip(groups, output, strict=True)
        ]
        outputs = [each.wait().to(dtype) for each in exchanges]
        return assembled(self._features, self._engine.readers, ctx.features, groups, outputs, dims)

    def _is_sharded(self, group: list[int]) -> bool:
        return self._engine.readers[group[0]].is_sharded

    def _is_pooled(self, group: list[int]) -> bool:
        return self._engine.readers[group[0]].pooling is not None

    def _by_owner(self, number: int, features: list[Bags]) -> tuple[KeyedJaggedTensor, Tensor]:
        """Returns each feature's ids for each rank, and the position that each id has there."""
        lookup, size = self._engine.lookups[number], self._ranks.size
        ids, factors = _inputs.to_join(features)
        if factors is not None and factors.requires_grad:
            raise NotImplementedError("the ids' weights get no gradient from a sharded table")
        values, offsets, are_unsound = lookup.joined(ids)
        assert lookup.raw
        if are_unsound is not None and are_unsound.any():
            lookup.faults.raise_first()
        if (means := lookup.mean_factors(values, offsets)) is not None:
            factors = means if factors is None else factors * means

        values, counts = values.long(), offsets.new_tensor([each.ids.numel() for each in features])
        _, has_padding, padding = lookup.raw.rules.repeat_interleave(counts, 0).unbind(1)
        # Padding stays here, or one rank would get it all.
        owners = self._ranks.owners_of(values).where(
            (has_padding == 0) | (values != padding), self._ranks.rank
        )
        lengths, _, factors, _, positions = ops.block_bucketize_sparse_features(
            offsets.diff(), owners, False, True, torch.ones_like(counts), size, factors
        )
        assert positions is not None
        routed = KeyedJaggedTensor(
            [str(feature) for feature in range(len(features))] * size,
            torch.empty_like(values).index_copy_(0, positions, values),
            factors,
            lengths,
            stride=ids.batch_size,
        )
        return routed, positions

    def _send_back(self, group: list[int], rows: Tensor, context: SequenceShardingContext) -> Any:
        ranks = self._ranks
        if self._is_pooled(group):
            sizes = context.batch_size_per_rank or [len(rows)]
            # Gloo needs parts of one size.
            if len(set(sizes)) > 1:
                rows = pad_sequence([*rows.split(sizes)], batch_first=True).flatten(0, 1)
            exchange = dist_data.PooledEmbeddingsReduceScatter(ranks.group)(rows)
            exchange.callbacks.append(lambda sums: sums[: sizes[ranks.rank]])
            return exchange
        splits = [len(group)] * ranks.size
        return dist_data.SequenceEmbeddingsAllToAll(ranks.group, splits, rows.device)(
            rows,
            context.lengths_after_input_dist,
            context.input_splits,
            context.output_splits,
            context.unbucketize_permute_tensor,
            context.batch_size_per_rank,
            context.sparse_features_recat,
        )

    def _changes_of(self, table: KeyedWeight, since: int) -> dict[str, Tensor]:
        """Every rank gets the changes of all, on the CPU."""
        parts: list[Any] = [None] * self._ranks.size
        own = {name: each.cpu() for name, each in super()._changes_of(table, since).items()}
        dist.all_gather_object(parts, own, self._ranks.group)
        if len({"evicted" in part for part in parts}) > 1:
            return self._changes_of(table, 0)
        return {name: torch.cat([part[name] for part in parts]) for name in own}

    def apply_changes(self, changes: Mapping[str, Tensor]) -> NoReturn:
        raise NotImplementedError("only a copy that is not sharded can apply changes")

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(
            "a sharded module cannot be copied or pickled. Save its state_dict with "
            "torch.distributed.checkpoint"
        )


class EmbeddingTablesSharder(types.ModuleSharder):  # type: ignore[misc]
    """Replaces each `EmbeddingTables` that has keyed tables by a `ShardedEmbeddingTables`.

    The planner cannot know how large those will grow, so leave them room.
    """

    #: TorchRec's planner reads this. The optimizer is `serrate.optim`'s, and is not fused.
    fused_params = None

    @property
    def module_type(self) -> type[EmbeddingTables]:
        return EmbeddingTables

    def shardable_parameters(self, module: EmbeddingTables) -> dict[str, nn.Parameter]:
        return {table.index.name: table.weight for table in module._engine.keyed.values()}

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [types.ShardingType.ROW_WISE.value]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"]

    def shard(
        self,
        module: EmbeddingTables,
        params: Any,
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingTables:
        if isinstance(env, types.ShardingEnv2D):
            raise NotImplementedError("keyed tables cannot be replicated, as 2-D sharding would")
        return ShardedEmbeddingTables(module, env.process_group, device or torch.device("cpu"))
