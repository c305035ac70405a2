// The runs that begin in a block's tile of entries, and the order in which its teams take them.
//
// Most runs are one entry, and a few are long. Teams that share a warp all take as long as the
// slowest, so the runs are grouped by kind. The long ones go first, and get a crew each if the
// block has teams to spare.
#pragma once

#include "embedding/backward/sums.cuh"

namespace serrate::embedding {

// Returns the end of the run that has this position. The whole warp calls this.
__device__ inline uint32_t end_of_run(const Indices& keys, uint32_t position) {
  const int64_t key = keys[position];
  const auto advance = [&](uint32_t shift) {
    const int64_t probe = position + (int64_t{threadIdx.x % kWarpSize + 1} << shift);
    const uint32_t others = ~__ballot_sync(kWholeWarp, probe < keys.size && keys[probe] == key);
    position += (others ? __ffs(others) - 1 : kWarpSize) << shift;
    return others == 0;
  };
  // The steps grow 32 times while all lanes stay in the run, and then shrink again.
  uint32_t shift = kWarpShift;
  while (advance(shift)) shift += kWarpShift;
  while (shift > 0) advance(shift -= kWarpShift);
  return position + 1;
}

// This lives in shared memory.
struct Tile {
  enum Kind { kLong, kShort, kSingle, kNumKinds };
  // One batch of loads adds all but the first entry of a short run.
  static constexpr uint32_t kMaxShortRun = 4;

  uint16_t dims[kMaxTileSize];  // It is zero for a run without a row.
  uint32_t starts[kMaxTileSize + 1];
  uint8_t runs_of_kind[kNumKinds][kMaxTileSize];
  uint32_t counts[kNumKinds];
  uint32_t num_runs;
  uint32_t max_dim;

  // One warp calls this.
  __device__ void find_runs(const Indices& keys, uint32_t tile_size) {
    const uint32_t first = blockIdx.x * tile_size;
    const uint32_t end = min(first + tile_size, uint32_t(keys.size));
    keys.is_int64 ? find_starts<int64_t>(keys, first, end) : find_starts<int32_t>(keys, first, end);
  }

  static int64_t max_staged(const RunSums& sums, uint32_t tile_size) {
    return tile_size + (sums.num_levels > 0 ? 2 << sums.chunk_shift : sums.entries.keys.size);
  }

  // Copies the sources that the runs need, from the first run's on. Only the last run can reach far
  // beyond the tile, so its chunks are left out. The last threads begin, since the first locate.
  __device__ void stage(const RunSums& sums, GradientSource* staged) const {
    if (num_runs == 0) return;
    uint32_t first = starts[num_runs - 1] + 1, end = starts[num_runs];
    Ends items = sums.take_ends(0, first, end);
    const uint32_t num_earlier = items.first - starts[0];
    items = {starts[0], num_earlier + items.count, num_earlier + items.num_before_gap, items.gap};
#pragma unroll 2
    for (uint32_t i = blockDim.x - 1 - threadIdx.x; i < items.count; i += blockDim.x) {
      staged[i] = sums.entries.source(items[i]);
    }
  }

  // Returns the sum of a run's entries but its first. The whole crew calls this, and gets it.
  template <int N>
  __device__ Eight<float> sum_rest(const RunSums& sums, const GradientSource* staged, uint32_t run,
                                   Crew crew, Slice<N> slice, float limit) const {
    // More would spill registers.
    constexpr int kRowsInFlight = N == 1 ? 1 : 3, kChunksInFlight = N == 1 ? 1 : 2;
    uint32_t first = starts[run] + 1, end = slice.dim > 0 ? starts[run + 1] : first;
    Ends items = sums.take_ends(0, first, end);
    Eight<float> result = {};
    sums.add_chunks<kChunksInFlight>(crew, slice, first, end, result);
    items.first -= starts[0];
    if (run + 1 == num_runs) items.gap = 0;
    sums.add_entries<kRowsInFlight>(
        crew, slice, items, [&](uint32_t i) { return staged[i]; }, limit, result);
    crew.add_up(result.at);
    return result;
  }

  // Lists the runs for which `locate(run)` returns a width. The whole block calls this.
  template <class Locate>
  __device__ void enlist(Locate locate) {
    uint32_t widest = 0;
#pragma unroll 1
    for (uint32_t run = threadIdx.x; run < num_runs; run += blockDim.x) {
      const uint32_t dim = dims[run] = locate(run), length = starts[run + 1] - starts[run];
      const Kind kind = length == 1 ? kSingle : length <= kMaxShortRun ? kShort : kLong;
      // This order may differ between launches, but no result depends on it.
      if (dim > 0) runs_of_kind[kind][atomicAdd(&counts[kind], 1)] = run;
      widest = max(widest, dim);
    }
    if (widest > 0) atomicMax(&max_dim, widest);
  }

  // Calls `visit(run, dim, next)` for the runs of one entry. A team's last has itself as the next.
  template <class Visit>
  __device__ void for_each_single(Team team, Visit visit) const {
    const uint32_t count = uniform(counts[kSingle]);
    for_each_slot(team, threadIdx.x, count, [&](uint32_t slot, bool is_own) {
      const uint32_t run = runs_of_kind[kSingle][slot], later = slot + (blockDim.x >> team.shift);
      visit(run, is_own ? dims[run] : 0u, runs_of_kind[kSingle][later < count ? later : slot]);
    });
  }

  // Calls `visit(run, dim, crew)` for the others. The last teams begin, having had the least to do.
  template <class Visit>
  __device__ void for_each_multiple(Team team, Visit visit) const {
    const uint32_t num_long = uniform(counts[kLong]), num_teams = blockDim.x >> team.shift;
    Crew crew = {team};
    while (crew.threads_shift() < kWarpShift && num_long * crew.size() * 2 <= num_teams) {
      ++crew.shift;
    }
    const uint32_t long_end = num_long << crew.shift, end = long_end + uniform(counts[kShort]);
    for_each_slot(team, blockDim.x - 1 - threadIdx.x, end, [&](uint32_t slot, bool is_own) {
      const bool is_long = slot < long_end;
      const uint32_t run =
          is_long ? runs_of_kind[kLong][slot >> crew.shift] : runs_of_kind[kShort][slot - long_end];
      visit(run, is_own ? dims[run] : 0u, Crew{team, is_long && is_own ? crew.shift : 0});
    });
  }

 private:
  // The teams of a warp keep in step, and so do those of a block if they span warps. A team that is
  // left without a slot of its own only keeps the others company.
  template <class Visit>
  __device__ static void for_each_slot(Team team, uint32_t thread, uint32_t count, Visit visit) {
    const uint32_t in_step = team.size() > kWarpSize ? blockDim.x : kWarpSize;
    const uint32_t own = (thread & (in_step - 1)) >> team.shift;
#pragma unroll 1
    for (uint32_t first = uniform((thread & -in_step) >> team.shift); first < count;
         first += blockDim.x >> team.shift) {
      visit(min(first + own, count - 1), first + own < count);
    }
  }

  template <class Key>
  __device__ void find_starts(const Indices& all_keys, uint32_t first, uint32_t end) {
    constexpr int kGroups = kMaxTileSize / kWarpSize;
    const Key* keys = reinterpret_cast<const Key*>(all_keys.data);
    const uint32_t lane = threadIdx.x, last = all_keys.size - 1;
    const auto is_start = [&](uint32_t position) {
      const Key key = __ldg(keys + min(position, last));
      const Key before = __ldg(keys + min(position - 1, last));
      // The first position wraps around, so both ends of the list are starts.
      return (position - 1 >= last) | (key != before);
    };
    uint32_t start_bits = 0;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      start_bits |= is_start(min(first + i * kWarpSize + lane, end)) << i;
    }
    const uint32_t starts_after = __ballot_sync(kWholeWarp, is_start(end + lane));

    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t group = first; group < end; group += kWarpSize, start_bits >>= 1) {
      const bool has_run = (start_bits & 1) && group + lane < end;
      const uint32_t lanes = __ballot_sync(kWholeWarp, has_run);
      if (has_run) starts[count + __popc(lanes & ((1u << lane) - 1))] = group + lane;
      count += __popc(lanes);
    }
    const bool ends_far_away = count > 0 && !starts_after;
    const uint32_t last_end =
        ends_far_away ? end_of_run(all_keys, end) : end + __ffs(starts_after) - 1;
    if (lane < kNumKinds) counts[lane] = 0;
    if (lane == 0) starts[count] = last_end, num_runs = count, max_dim = 0;
  }
};

}  // namespace serrate::embedding
