// Finds where each key's run begins in a sorted list: the keys [0, 0, 2] begin at [0, 2, 2, 3].
//
// A thread searches for one key, so that neither a long run nor a long gap holds anything up.

#include "common/search.cuh"

namespace serrate {

struct StartsArgs {  // [rust]
  Indices keys;
  MutableIndices starts;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void starts_kernel(const StartsArgs args) {
  const int64_t key = thread_in_grid();
  if (key >= args.starts.size) return;
  args.starts.set(key, SegmentRange::all(args.keys).find(key - 1, args.keys) + 1);
}

}  // namespace

extern "C" cudaError_t serrate_find_starts(const StartsArgs& args, cudaStream_t stream) {
  return launch(starts_kernel, Grid::of_threads(args.starts.size, kThreads), stream, args);
}

}  // namespace serrate
