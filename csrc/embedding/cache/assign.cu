// Gives a batch's misses their ways. One launcher plans, and the other changes the tags.
//
// The misses arrive sorted by set. A warp owns the sets that begin in its few entries. For each, it
// sorts the ways by rising worth and the misses by falling count, and lane n pairs the n-th of
// both. Latency limits the speed. The outcome is the same on every run.

#include "common/indices.cuh"
#include "common/warp_sort.cuh"
#include "embedding/cache/usage.cuh"

namespace serrate::embedding {

struct AssignArgs {
  Indices sets;  // sorted; the number of sets for a row that is no miss
  Indices rows;  // distinct, and ascending within a set
  Cells<int64_t> tags;
  Cells<int32_t> changed;  // per location; without these, any row may have changed
  Usage usage;
  // Per entry. Both lists of rows hold kNoRow before the plan.
  int32_t* locations;
  int64_t* arriving;
  int64_t* leaving;  // only a row that must be written back
};

static_assert(sizeof(AssignArgs) == 328 && kWays == kWarpSize);

namespace {

constexpr int kThreads = 128;
constexpr int kEntriesPerWarp = 8;

struct Miss {
  static constexpr int32_t kNone = INT32_MAX;

  int64_t rarity = INT64_MAX;  // the complement of its count
  int32_t entry = kNone;

  __device__ bool precedes(const Miss& other) const {
    return rarity < other.rarity || (rarity == other.rarity && entry < other.entry);
  }
};

// The set's first 32 misses, by falling count and then by row. The whole warp calls this.
__device__ Miss leading_misses(const AssignArgs& args, int64_t first_entry, uint32_t set) {
  Miss leading;
  for (int64_t entry = first_entry + threadIdx.x % kWarpSize;; entry += kWarpSize) {
    Miss next;
    if (entry < args.sets.size && args.sets[entry] == set) {
      next.entry = entry;
      next.rarity = ~args.usage.count_of(args.rows[entry]);
    }
    if (!args.usage.counts.exist()) return next;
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
  const Usage& usage = args.usage;
  uint32_t location = set * kWays + threadIdx.x % kWarpSize;
  int64_t worth = usage.worth(location, args.tags[location]);
  const Miss miss = leading_misses(args, first_entry, set);
  sort_as_warp<Order::kAscending>(worth, location);

  if (miss.entry == Miss::kNone || worth == Usage::kMustStay) return;
  if (usage.counts.exist() && worth > ~miss.rarity) return;
  args.locations[miss.entry] = location;
  args.arriving[miss.entry] = args.rows[miss.entry];
  const bool has_changed = !args.changed.exist() || args.changed[location];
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
    if (args.changed.exist()) args.changed[location] = false;
    args.usage.touch(location);
  }
  const int num_placed = __syncthreads_count(row != kNoRow);
  if (threadIdx.x == 0) args.usage.stats.add(Stats::kLeftOut, -num_placed);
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
