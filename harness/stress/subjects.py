"""The valid calls from which every stress test starts. Each op is here without being listed."""

from functools import partial

import torch

from harness import samples
from harness.samples import stateful
from harness.stress.call import Call
from harness.stress.recordings import SCENES, recorded
from serrate._core.registry import OPS

SMALL = 7


def _with_a_list(size, device):
    columns, operands = samples.SAMPLES["fused_uint64_mod"](size, device)
    return columns, operands.tolist()


_SAMPLES = {
    **samples.SAMPLES,
    **stateful.SAMPLES,
    # These private ops serve the wrappers, traced graphs and a padding of -0.0.
    "_fused_multi_hash__list": samples.SAMPLES["fused_multi_hash"],
    "_jagged_to_padded_dense__no_default": samples.SAMPLES["jagged_to_padded_dense"],
    "_fused_number_mask__any_rank": samples.SAMPLES["fused_number_mask"],
    "_fused_number_mask__any_rank_traced": samples.SAMPLES["fused_number_mask"],
    "_fused_uint64_mod__list": _with_a_list,
    "_ids_encode__list": _with_a_list,
    "_transpose_embedding_input__2022": lambda *args: (
        *samples.SAMPLES["transpose_embedding_input"](*args),
        False,
    ),
}


def mirrors_a_public_op(name):
    """Such a private op gets the arguments of its public one."""
    return name.startswith("_") and name[1:] in OPS


def _sampled(name, size, **options):
    return Call.of(name, _SAMPLES[name](size, "cpu"), **options)


def _recorded(scene, name, size):
    return recorded(scene, size)[name]


def _optional_sizes(name):
    arguments = getattr(torch.ops.serrate, name).default._schema.arguments
    return [argument.name for argument in arguments if str(argument.type) == "Optional[int]"]


def _nested(size):
    offsets = [torch.arange(count + 1) * 2 for count in (size, 2 * size)]
    values, dense = torch.randn(4 * size, 3), torch.randn(size, 3, 2, 3)
    return Call.of("jagged_dense_elementwise_add", (values, offsets, dense))


def _bucketize_unevenly(size):
    return _sampled(
        "block_bucketize_sparse_features",
        size,
        batch_size_per_feature=torch.tensor([size + 2, size - 2]),
        block_bucketize_pos=[torch.tensor([0, 5, 9, 40, 80]), torch.tensor([0, 9, 9, 70, 99])],
        total_num_blocks=torch.tensor([4, 8]),
        keep_orig_idx_per_feature=torch.tensor([False, True]),
    )


def _transpose_unevenly(size):
    bags = torch.arange(2 * size, dtype=torch.int32)
    infos = bags // size << 26 | bags % size
    return _sampled("transpose_embedding_input", size, vbe_b_t_map=infos, total_unique_indices=20)


def _uneven(name, size):
    return _sampled(name, size, B_offsets=torch.tensor([0, 2, size, 3 * size]))


def _check_bounds_fatally(size):
    options = {"rows_per_table": torch.tensor([10, 10]), "bounds_check_mode": 0}
    return _sampled(
        "bounds_check_indices", size, B_offsets=torch.tensor([0, 2, 2 * size]), **options
    )


def _look_up_into(size):
    count, locations = torch.tensor([size - 2]), torch.zeros(size, dtype=torch.int32)
    options = {"num_uniq_cache_indices": count, "lxu_cache_locations_output": locations}
    return _sampled("lxu_cache_lookup", size, **options)


# Each makes a call from a size.
_MAKERS = {
    **{name: partial(_sampled, name) for name in _SAMPLES},
    **{
        f"{name}-unsized": partial(_sampled, name, **dict.fromkeys(sizes))
        for name in _SAMPLES
        if (sizes := _optional_sizes(name))
    },
    **{
        f"{name}-{scene}": partial(_recorded, scene, name)
        for scene in SCENES
        for name in recorded(scene, SMALL)
        if name.startswith("_") and not mirrors_a_public_op(name)
    },
    # What the samples leave out.
    "block_bucketize_sparse_features-uneven": _bucketize_unevenly,
    "bounds_check_indices-fatal": _check_bounds_fatally,
    "jagged_dense_elementwise_add-nested": _nested,
    "linearize_cache_indices-uneven": partial(_uneven, "linearize_cache_indices"),
    "lxu_cache_lookup-into": _look_up_into,
    "transpose_embedding_input-uneven": _transpose_unevenly,
}
SUBJECTS = list(_MAKERS)


def call_of(subject, size=SMALL):
    """Its floats are eighths. Any float type holds those, and their sums have no order.

    They are rounded up, so that a learning rate does not become zero.
    """
    torch.manual_seed(0)
    call = _MAKERS[subject](size)
    floats = [slot for slot in call.slots_of(torch.TensorType) if slot.value.is_floating_point()]
    return call.with_values((slot, (slot.value * 8).ceil() / 8) for slot in floats)
