// Finds the location of each row in the cache, and unlocks locations. A thread owns an entry.
// The L2 cache's rate limits the lookup's speed: a set is 256 bytes.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/cache/usage.cuh"

namespace serrate::embedding {

struct CacheLookupArgs {  // [rust]
  Indices rows;
  Indices num_rows;     // If it has an entry, only that many rows get a location.
  int64_t invalid_row;  // [rust: i64]
  TagMatrix tags;
  Strided<int32_t> stats;
  Strided<int32_t> locations;
};

struct UnlockArgs {  // [rust]
  Indices locations;
  Strided<int32_t> locks;
  uint32_t* unlocked;  // It has a bit for each location, and is zero at the launch.
};

namespace {

constexpr int kThreads = 128;

__global__ __launch_bounds__(kThreads) void cache_lookup_kernel(
    const __grid_constant__ CacheLookupArgs args) {
  const int64_t index = thread_in_grid();
  bool is_miss = false;
  if (index < args.rows.size && (args.num_rows.size == 0 || index < args.num_rows[0])) {
    const int64_t row = args.rows[index];
    const int32_t location = row == args.invalid_row ? kCacheMiss : args.tags.locate(row);
    args.locations[index] = location;
    is_miss = location == kCacheMiss && row != args.invalid_row;
  }
  if (!args.stats.exists()) return;
  const int num_misses = __syncthreads_count(is_miss);
  if (threadIdx.x == 0) add_to(args.stats, Stat::kLookupMisses, num_misses);
}

// Of the threads with one location, the one that sets its bit unlocks it.
__global__ __launch_bounds__(kThreads) void unlock_kernel(const UnlockArgs args) {
  if (thread_in_grid() >= args.locations.size) return;
  const uint64_t location = args.locations[thread_in_grid()];
  if (!args.locks.has(location)) return;
  const uint32_t bit = 1u << location % kWays;
  if (!(atomicOr(args.unlocked + location / kWays, bit) & bit)) --args.locks[location];
}

}  // namespace

extern "C" cudaError_t serrate_cache_lookup(const CacheLookupArgs& args, cudaStream_t stream) {
  return launch(cache_lookup_kernel, Grid::of_threads(args.rows.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_cache_unlock(const UnlockArgs& args, cudaStream_t stream) {
  return launch(unlock_kernel, Grid::of_threads(args.locations.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
