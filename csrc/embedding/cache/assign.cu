// Gives a batch's misses their ways. One launcher plans, and the other changes the tags.
//
// The misses arrive sorted by set. A warp owns the sets that begin in its few entries. For each, it
// sorts the ways by rising worth and the misses by falling count, and lane n pairs the n-th of
// both. Latency limits the speed. The outcome is the same on every run.

#include "common/indices.cuh"
#include "common/sort/warp.cuh"
#include "embedding/cache/usage.cuh"

namespace serrate::embedding {

struct AssignArgs {  // [rust]
  Indices sets;      // They are sorted. A row that is no miss has the number of sets.
  Indices rows;      // They are distinct, and ascend within a set.
  Strided<int64_t> tags;
  Strided<int32_t> changed;  // Without these flags, any row may have changed.
  UsageRecord usage;
  // The plan has an item for each entry. Both lists of rows hold kNoRow before it is made.
  int32_t* locations;
  int64_t* arriving;
  int64_t* leaving;  // Only a row that must be written back counts as leaving.
};

namespace {

static_assert(kWays == kWarpSize);

constexpr int kThreads = 128;
constexpr int kEntriesPerWarp = 8;

struct Miss {
  static constexpr int32_t kNone = INT32_MAX;

  int64_t rarity = INT64_MAX;  // This is the complement of its count.
  int32_t entry = kNone;

  __device__ bool precedes(const Miss& other) const {
    return rarity < other.rarity || (rarity == other.rarity && entry < other.entry);
  }
};

// Returns the set's first 32 misses, by falling count and then by row. The whole warp calls this.
__device__ Miss leading_misses(const AssignArgs& args, int64_t first_entry, uint32_t set) {
  Miss leading;
  for (int64_t entry = first_entry + threadIdx.x % kWarpSize;; entry += kWarpSize) {
    Miss next;
    if (entry < args.sets.size && args.sets[entry] == set) {
      next.entry = entry;
      next.rarity = ~args.usage.count_of(args.rows[entry]);
    }
    if (!args.usage.counts.exists()) return next;
    const bool may_have_more = __all_sync(kWholeWarp, next.entry != Miss::kNone);

    // Against a rising list and a falling one, the lesser in each lane are the least of both.
    sort_as_warp<Order::kAscending>(next.rarity, next.entry);
    next = {__shfl_xor_sync(kWholeWarp, next.rarity, kWarpSize - 1),
            __shfl_xor_sync(kWholeWarp, next.entry, kWarpSize - 1)};
    if (next.precedes(leading)) leading = next;
    sort_as_warp<Order::kAscending>(leading.rarity, leading.entry);
    if (!may_have_more) return leading;
  }
}

// The whole warp calls this.
__device__ void plan_set(const AssignArgs& args, int64_t first_entry, uint32_t set) {
  const UsageRecord& usage = args.usage;
  uint32_t location = set * kWays + threadIdx.x % kWarpSize;
  int64_t worth = usage.worth(location, args.tags[location]);
  const Miss miss = leading_misses(args, first_entry, set);
  sort_as_warp<Order::kAscending>(worth, location);

  if (miss.entry == Miss::kNone || worth == kMustStay) return;
  if (usage.counts.exists() && worth > ~miss.rarity) return;
  args.locations[miss.entry] = location;
  args.arriving[miss.entry] = args.rows[miss.entry];
  const bool has_changed = !args.changed.exists() || args.changed[location];
  if (has_changed) args.leaving[miss.entry] = args.tags[location];
}

__global__ __launch_bounds__(kThreads) void plan_kernel(const __grid_constant__ AssignArgs args) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first = thread_in_grid() / kWarpSize * kEntriesPerWarp, entry = first + lane;
  const uint32_t no_set = args.tags.size / kWays;
  const uint32_t set = lane < kEntriesPerWarp && entry < args.sets.size ? args.sets[entry] : no_set;
  const bool begins_set = set != no_set && (entry == 0 || args.sets[entry - 1] != set);

  for (uint32_t lanes = __ballot_sync(kWholeWarp, begins_set); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    plan_set(args, first + owner, __shfl_sync(kWholeWarp, set, owner));
  }
}

__global__ __launch_bounds__(kThreads) void commit_kernel(const __grid_constant__ AssignArgs args) {
  const int64_t entry = thread_in_grid();
  const int64_t row = entry < args.rows.size ? args.arriving[entry] : kNoRow;
  if (row != kNoRow) {
    const uint32_t location = args.locations[entry];
    args.tags[location] = row;
    if (args.changed.exists()) args.changed[location] = false;
    args.usage.touch(location);
  }
  const int num_placed = __syncthreads_count(row != kNoRow);
  if (threadIdx.x == 0) add_to(args.usage.stats, Stat::kLeftOut, -num_placed);
}

}  // namespace

extern "C" cudaError_t serrate_cache_plan(const AssignArgs& args, cudaStream_t stream) {
  const int64_t num_threads = ceil_div(args.sets.size, kEntriesPerWarp) * kWarpSize;
  return launch(plan_kernel, Grid::of_threads(num_threads, kThreads), stream, args);
}

extern "C" cudaError_t serrate_cache_commit(const AssignArgs& args, cudaStream_t stream) {
  return launch(commit_kernel, Grid::of_threads(args.rows.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
