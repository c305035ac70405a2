// What the cache remembers of its rows' use, by which it chooses the ones to give up.
#pragma once

#include "embedding/cache/tags.cuh"

namespace serrate::embedding {

// FBGEMM's `uvm_cache_stats`.
struct Stats : Cells<int32_t> {
  enum Index { kCalls, kRequested, kDistinct, kMisses, kLeftOut, kLookupMisses };

  __device__ void add(Index index, int32_t amount) const {
    if (exist() && amount != 0) atomicAdd(&(*this)[index], amount);
  }
};

// With counts the policy is LFU, and else LRU. Any of the cells may be absent.
struct Usage {
  Cells<int64_t> stamps;  // per location: when it was last used
  Cells<int64_t> counts;  // per row: how often
  Cells<int32_t> locks;   // per location: the batches that still need it; only beside stamps
  Stats stats;
  Cells<int64_t> clock;  // on the device, so that a CUDA graph can advance it
  int64_t stamp;         // without a clock
  uint64_t num_held;     // the earlier stamps whose rows must stay

  __device__ int64_t now() const { return clock.exist() ? clock[0] : stamp; }

  __device__ void touch(uint32_t location) const {
    if (locks.exist() && stamps[location] != now()) ++locks[location];
    if (stamps.exist()) stamps[location] = now();
  }

  __device__ int64_t count_of(int64_t row) const { return counts.has(row) ? counts[row] : 0; }

  static constexpr int64_t kMustStay = INT64_MAX;

  // Of a way with that row. The lowest is the first to go.
  __device__ int64_t worth(uint32_t location, int64_t row) const {
    if (locks.exist() && locks[location] > 0) return kMustStay;
    if (row < 0) return INT64_MIN;
    if (stamps.exist() && uint64_t(now()) - stamps[location] <= num_held) return kMustStay;
    return counts.exist() ? count_of(row) : stamps[location];
  }
};

static_assert(sizeof(Usage) == 176);

}  // namespace serrate::embedding
