// For each row, its set if the cache lacks it, and else the number of sets. A hit stamps its way.
//
// A warp owns a few rows. A lane hashes one of them, and then compares its way of each one's set,
// with all those loads in flight together. Memory limits the speed: a set is 256 bytes.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/cache.cuh"

namespace serrate::embedding {

struct FindUncachedArgs {
  Indices rows;
  Indices num_rows;  // one entry: how many of `rows` count
  int64_t invalid_row;
  const int64_t* state;  // [sets, ways], contiguous: the row in each way
  Divisor num_sets;
  int64_t* stamps;  // [sets, ways]
  int64_t stamp_strides[2];
  int64_t stamp;
  int32_t* sets;
};

static_assert(sizeof(FindUncachedArgs) == 136);

namespace {

constexpr int kThreads = 128;
constexpr int kRowsPerWarp = 8;

__global__ __launch_bounds__(kThreads) void find_uncached_kernel(const FindUncachedArgs args) {
  static_assert(kWays == kWarpSize);
  const int lane = threadIdx.x % kWarpSize;
  const int64_t index = thread_in_grid() / kWarpSize * kRowsPerWarp + lane;
  const bool has_entry = lane < kRowsPerWarp && index < args.rows.size;
  const int64_t row = has_entry && index < args.num_rows[0] ? args.rows[index] : -1;
  const uint32_t no_set = args.num_sets.value;
  uint32_t set = row >= 0 && row != args.invalid_row ? set_of(row, args.num_sets) : no_set;

  uint32_t sets[kRowsPerWarp];
  int64_t residents[kRowsPerWarp];
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    sets[i] = __shfl_sync(kWholeWarp, set, i);
    residents[i] = sets[i] < no_set ? __ldg(args.state + size_t{sets[i]} * kWays + lane) : 0;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    const bool is_hit = (residents[i] == __shfl_sync(kWholeWarp, row, i)) & (sets[i] < no_set);
    if (is_hit)
      args.stamps[sets[i] * args.stamp_strides[0] + lane * args.stamp_strides[1]] = args.stamp;
    if (__any_sync(kWholeWarp, is_hit) && lane == i) set = no_set;
  }
  if (has_entry) args.sets[index] = set;
}

}  // namespace

extern "C" cudaError_t serrate_find_uncached(const FindUncachedArgs& args, cudaStream_t stream) {
  const int64_t num_threads = ceil_div(args.rows.size, kRowsPerWarp) * kWarpSize;
  return launch(find_uncached_kernel, Grid::of_threads(num_threads, kThreads), stream, args);
}

}  // namespace serrate::embedding
