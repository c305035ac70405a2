// Copies the row of each entry into `[entries, width]` floats, for a backward pass that will come
// after an update of the tables. Columns beyond a row's own are zero.
//
// A warp owns an entry, and a lane every 32nd of its columns. Memory limits the speed.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/cache/rows.cuh"
#include "embedding/tables/readers.cuh"

namespace serrate::embedding {

struct KeptRowsArgs {  // [rust]
  Indices keys;
  EntryWeights weights;
  float* rows;
  uint64_t width;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void kept_rows_kernel(
    const __grid_constant__ KeptRowsArgs args) {
  const int64_t position = thread_in_grid() / kWarpSize;
  if (position >= args.keys.size) return;
  const auto [data, dim, format] = args.weights.of(args.keys[position], position);
  const AnyRow row = AnyRow::at(data, format, dim);
  for (uint32_t column = threadIdx.x % kWarpSize; column < args.width; column += kWarpSize) {
    args.rows[position * args.width + column] =
        column < dim ? row.decode<1>(row.load<1>(column)).at[0] : 0;
  }
}

}  // namespace

extern "C" cudaError_t serrate_kept_rows(const KeptRowsArgs& args, cudaStream_t stream) {
  const Grid grid = Grid::of_threads(args.keys.size * kWarpSize, kThreads);
  return launch(kept_rows_kernel, grid, stream, args);
}

}  // namespace serrate::embedding
