// Gives a batch's misses their ways. It changes the tags, and leaves the rows to `moves.cu`.
//
// The misses arrive sorted by set. A warp owns the sets that begin in its few entries. For each, it
// sorts the ways by rising worth and the misses by falling count, and lane n pairs the n-th of
// both. Latency limits the speed. The outcome is the same on every run.

#include "common/indices.cuh"
#include "common/warp_sort.cuh"
#include "embedding/cache/usage.cuh"

namespace serrate::embedding {

struct AssignArgs {
  Indices sets;       // sorted; the number of sets for a row that is no miss
  Indices positions;  // of each of those in `rows`
  Indices rows;       // distinct and ascending
  Cells<int64_t> tags;
  Cells<int32_t> changed;  // per location; without these, any row may have changed
  Usage usage;
  int32_t* locations;  // per row; kCacheMiss at the launch
  int64_t* evicted;    // per row with a location: the row to write back first, or kNoRow
};

static_assert(sizeof(AssignArgs) == 352 && kWays == kWarpSize);

namespace {

constexpr int kThreads = 128;
constexpr int kEntriesPerWarp = 8;

struct Miss {
  static constexpr int32_t kNone = INT32_MAX;

  int64_t rarity = INT64_MAX;  // the complement of its count
  int32_t position = kNone;

  __device__ bool precedes(const Miss& other) const {
    return rarity < other.rarity || (rarity == other.rarity && position < other.position);
  }
};

// The set's first 32 misses, by falling count and then by row. The whole warp calls this.
__device__ Miss leading_misses(const AssignArgs& args, int64_t first_entry, uint32_t set) {
  Miss leading;
  for (int64_t entry = first_entry + threadIdx.x % kWarpSize;; entry += kWarpSize) {
    Miss next;
    if (entry < args.sets.size && args.sets[entry] == set) {
      next.position = args.positions[entry];
      next.rarity = ~args.usage.count_of(args.rows[next.position]);
    }
    if (!args.usage.counts.exist()) return next;
    const bool may_have_more = __all_sync(kWholeWarp, next.position != Miss::kNone);

    // Against a rising list and a falling one, the lesser in each lane are the least of both.
    sort_as_warp<Order::kAscending>(next.rarity, next.position);
    next = {__shfl_xor_sync(kWholeWarp, next.rarity, kWarpSize - 1),
            __shfl_xor_sync(kWholeWarp, next.position, kWarpSize - 1)};
    if (next.precedes(leading)) leading = next;
    sort_as_warp<Order::kAscending>(leading.rarity, leading.position);
    if (!may_have_more) return leading;
  }
}

// Returns whether this lane has placed a row. The whole warp calls this.
__device__ bool fill_set(const AssignArgs& args, int64_t first_entry, uint32_t set) {
  const Usage& usage = args.usage;
  uint32_t location = set * kWays + threadIdx.x % kWarpSize;
  int64_t worth = usage.worth(location, args.tags[location]);
  const Miss miss = leading_misses(args, first_entry, set);
  sort_as_warp<Order::kAscending>(worth, location);
  __syncwarp();  // A lane now writes the way that another has read.

  if (miss.position == Miss::kNone || worth == Usage::kMustStay) return false;
  if (usage.counts.exist() && worth > ~miss.rarity) return false;
  const bool has_changed = !args.changed.exist() || args.changed[location];
  if (args.changed.exist()) args.changed[location] = false;
  args.evicted[miss.position] = has_changed ? args.tags[location] : kNoRow;
  args.locations[miss.position] = location;
  args.tags[location] = args.rows[miss.position];
  usage.touch(location);
  return true;
}

__global__ __launch_bounds__(kThreads) void assign_kernel(const __grid_constant__ AssignArgs args) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first = thread_in_grid() / kWarpSize * kEntriesPerWarp, entry = first + lane;
  const uint32_t no_set = args.tags.size / kWays;
  const uint32_t set = lane < kEntriesPerWarp && entry < args.sets.size ? args.sets[entry] : no_set;
  const bool begins_set = set != no_set && (entry == 0 || args.sets[entry - 1] != set);

  int num_placed = 0;
  for (uint32_t lanes = __ballot_sync(kWholeWarp, begins_set); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    const bool has_placed = fill_set(args, first + owner, __shfl_sync(kWholeWarp, set, owner));
    num_placed += __popc(__ballot_sync(kWholeWarp, has_placed));
  }
  if (lane == 0) args.usage.stats.add(Stats::kLeftOut, -num_placed);
}

}  // namespace

extern "C" cudaError_t serrate_cache_assign(const AssignArgs& args, cudaStream_t stream) {
  const int64_t num_threads = ceil_div(args.sets.size, kEntriesPerWarp) * kWarpSize;
  return launch(assign_kernel, Grid::of_threads(num_threads, kThreads), stream, args);
}

}  // namespace serrate::embedding
