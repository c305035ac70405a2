"""FBGEMM's names for the `sparse` family."""

from collections.abc import Mapping

from serrate import sparse

OPS = (
    "batch_index_select_dim0",
    "block_bucketize_sparse_features",
    "expand_into_jagged_permute",
    "group_index_select_dim0",
    "invert_permute",
    "jagged_index_select_2d_forward_v2",
    "jagged_unique_indices",
    "keyed_jagged_index_select_dim1",
    "kt_regroup_arguments",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
    "permute_multi_embedding",
    "permute_pooled_embs",
    "permute_pooled_embs_auto_grad",
    "permute_pooled_embs_auto_grad_split",
    "permute_pooled_embs_split",
    "regroup_keyed_tensor",
    "segment_sum_csr",
)
MODULES: Mapping[str, Mapping[str, object]] = {
    "fbgemm_gpu.permute_pooled_embedding_modules": {
        "PermutePooledEmbeddings": sparse.PermutePooledEmbeddings
    },
    "fbgemm_gpu.permute_pooled_embedding_modules_split": {
        "PermutePooledEmbeddingsSplit": sparse.PermutePooledEmbeddingsSplit
    },
}
