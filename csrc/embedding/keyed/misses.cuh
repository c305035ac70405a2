// Collects the ids that a search has missed, and elects the first copy of each in the batch.
//
// A search is one ordinary kernel. All work on its misses is one cooperative kernel, whose stages
// wait for each other. So a batch without a miss costs two launches, and the host learns nothing.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>

#include "common/hash.cuh"
#include "common/launch.cuh"

namespace serrate::embedding {

// A search has a thread for each id. Several ids in flight take more registers, and are slower.
constexpr int kSearchThreads = 256;
constexpr int kStageThreads = 1024;

// Its bits order misses by their position.
struct alignas(8) Miss {  // [rust]
  uint32_t note;          // The search may leave anything here.
  uint32_t position;

  static constexpr unsigned long long kNone = ~0ull;

  __device__ unsigned long long bits() const { return uint64_t{position} << 32 | note; }
  __device__ static Miss of(uint64_t bits) { return {uint32_t(bits), uint32_t(bits >> 32)}; }
};

// The copies of one id meet in a ballot.
struct alignas(16) Ballot {  // [rust]
  uint64_t first;            // These are the bits of the first copy's miss.
  uint32_t count;            // The kernel may use these two, which begin at zero.
  uint32_t slot;
};

// Calls `visit(i)` for each `i` below `count`, across the grid. A warp leaves the loop together.
template <class Visit>
__device__ void for_each_in_grid(uint32_t count, Visit visit) {
  const uint32_t lane = threadIdx.x % kWarpSize, stride = gridDim.x * blockDim.x;
  for (uint64_t first = thread_in_grid() - lane; first < count; first += stride) {
    if (first + lane < count) visit(uint32_t(first + lane));
    __syncwarp();
  }
}

// Adds `term` to a counter. The lanes that have the same one make one atomic addition.
template <class T>
__device__ void add_together(T* counter, T term) {
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(counter));
  if (threadIdx.x % kWarpSize == __ffs(peers) - 1) atomicAdd(counter, term * __popc(peers));
}

// A batch has fewer than 2^31 ids. For each there is room for a miss, and for two ballots.
struct Misses {     // [rust: Default]
  uint32_t* count;  // It is zero before the search, or null if nothing will be inserted.
  Miss* list;       // They are in any order.
  uint32_t* votes;  // Each miss notes its ballot here.
  Ballot* ballots;
  uint32_t num_ids;
  uint32_t num_multiprocessors;

  // A multiprocessor holds one such block, whatever its registers.
  Grid grid() const {
    const int64_t most = std::min<int64_t>(num_multiprocessors, kStageThreads);
    return {std::clamp<int64_t>(ceil_div(num_ids, kStageThreads), 1, most), kStageThreads};
  }

  // Lists this thread's id if it was missed. The whole block of a search calls this.
  __device__ void add(bool is_missed, Miss miss) const {
    __shared__ uint32_t next;
    const uint32_t in_block = __syncthreads_count(is_missed);
    if (in_block == 0) return;
    if (threadIdx.x == 0) next = atomicAdd(count, in_block);
    __syncthreads();
    if (is_missed) list[atomicAdd(&next, 1)] = miss;
  }

  // The size of a hash table with an entry for each miss. Its longest chain holds a stage up, so it
  // is as empty as there is room for.
  __device__ uint32_t table_size() const {
    return 2 * min(uint64_t{num_ids}, uint64_t{2} * *count);
  }

  // This is a stage before the election.
  __device__ void clear_ballots() const {
    for_each_in_grid(table_size(), [&](uint32_t i) { ballots[i] = {Miss::kNone, 0, 0}; });
  }

  // Casts the vote of miss number `i`. `is_copy(other)` tells whether another miss has its id.
  template <class IsCopy>
  __device__ Ballot& vote(uint32_t i, uint64_t hash, IsCopy is_copy) const {
    const unsigned long long own = list[i].bits();
    // One lane of a warp's copies goes first, so that the others find their ballot open.
    const unsigned peers = __match_any_sync(__activemask(), hash);
    const bool leads = threadIdx.x % kWarpSize == __ffs(peers) - 1;
    uint32_t number = leads ? cast(own, hash, is_copy) : 0;
    __syncwarp(peers);
    if (!leads) number = cast(own, hash, is_copy);
    return ballots[votes[i] = number];
  }

  // These two serve the stages after the election.
  __device__ Ballot& ballot_of(uint32_t i) const { return ballots[votes[i]]; }
  __device__ bool has_won(uint32_t i) const { return ballot_of(i).first == list[i].bits(); }

 private:
  // Returns the number of the ballot.
  template <class IsCopy>
  __device__ uint32_t cast(unsigned long long own, uint64_t hash, IsCopy is_copy) const {
    const uint32_t size = table_size();
    for (uint32_t number = scale_to(hash, size);; number = next_slot(number, size)) {
      auto* first = reinterpret_cast<unsigned long long*>(&ballots[number].first);
      // A popular id's later copies only read.
      unsigned long long seen = __ldcg(first);
      if (seen == Miss::kNone) seen = atomicCAS(first, Miss::kNone, own);
      if (seen == Miss::kNone) return number;
      if (!is_copy(Miss::of(seen))) continue;
      if (own < seen) atomicMin(first, own);
      return number;
    }
  }
};

}  // namespace serrate::embedding
