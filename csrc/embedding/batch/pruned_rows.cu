// Gives each id its row in a pruned table. A thread owns an id, and searches for its feature.

#include "common/search.cuh"
#include "embedding/batch/pruning.cuh"

namespace serrate::embedding {

struct PrunedRowsArgs {  // [rust]
  Indices ids;
  Indices feature_offsets;  // The position of each feature's first id, and then the last one's end.
  Pruning pruning;
  MutableIndices rows;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void pruned_rows_kernel(
    const __grid_constant__ PrunedRowsArgs args) {
  const int64_t position = thread_in_grid();
  if (position >= args.ids.size) return;
  const int64_t id = args.ids[position];
  const Indices& offsets = args.feature_offsets;
  const int64_t feature = SegmentRange::all(offsets).find(position, offsets);
  args.rows.set(position, is_real(feature, offsets)
                              ? args.pruning.row_of(args.pruning.of(feature), id)
                              : kNoRow);
}

}  // namespace

extern "C" cudaError_t serrate_pruned_rows(const PrunedRowsArgs& args, cudaStream_t stream) {
  return launch(pruned_rows_kernel, Grid::of_threads(args.ids.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
