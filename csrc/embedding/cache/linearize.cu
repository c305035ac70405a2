// Gives each id its row among the rows of all cached tables, or else the number of those rows.
//
// A thread owns an id, and searches for its feature. Memory limits the speed.

#include "common/search.cuh"

namespace serrate::embedding {

// The position of each feature's first id.
struct FeatureStarts {  // [rust]
  Indices offsets;
  Indices first_bags;  // Without these, each feature has `batch_size` bags.
  int64_t batch_size;

  __device__ int64_t operator[](int64_t feature) const {
    const int64_t bag = first_bags.size > 0 ? first_bags[feature] : feature * batch_size;
    return offsets[clamp(bag, offsets.size - 1)];
  }
};

struct CacheLinearizeArgs {  // [rust]
  Indices ids;
  FeatureStarts starts;
  Indices first_rows;      // This is FBGEMM's `cache_hash_size_cumsum`.
  int64_t first_position;  // The offsets count this many ids in front of `ids`.
  int64_t* rows;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void cache_linearize_kernel(const CacheLinearizeArgs args) {
  const int64_t position = thread_in_grid(), num_features = args.first_rows.size - 1;
  if (position >= args.ids.size) return;
  const int64_t id = args.ids[position];
  const int64_t feature =
      SegmentRange{0, num_features - 1}.find(args.first_position + position, args.starts);
  const int64_t first_row = args.first_rows[feature];
  args.rows[position] =
      id >= 0 && first_row >= 0 ? uint64_t(first_row) + id : args.first_rows[num_features];
}

}  // namespace

extern "C" cudaError_t serrate_cache_linearize(const CacheLinearizeArgs& args,
                                               cudaStream_t stream) {
  return launch(cache_linearize_kernel, Grid::of_threads(args.ids.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
