// The cache records the use of its rows, to choose the ones that it gives up.
#pragma once

#include "embedding/cache/tags.cuh"

namespace serrate::embedding {

// The entries of FBGEMM's `uvm_cache_stats`.
// [rust]
enum class Stat : uint8_t { kCalls, kRequested, kDistinct, kMisses, kLeftOut, kLookupMisses };

__device__ inline void add_to(const Strided<int32_t>& stats, Stat stat, int32_t amount) {
  if (stats.exists() && amount != 0) atomicAdd(&stats[uint64_t(stat)], amount);
}

// A way of this worth is never given up.
constexpr int64_t kMustStay = 0x7fffffffffffffff;  // [rust: i64]

// With counts the policy is LFU, and else LRU. Any of the tensors may be absent.
struct UsageRecord {        // [rust]
  Strided<int64_t> stamps;  // They say when each location was last used.
  Strided<int64_t> counts;  // They say how often each row was used.
  Strided<int32_t> locks;   // They count the batches that still need a location, and need stamps.
  Strided<int32_t> stats;
  Strided<int64_t> clock;  // It is on the device, so that a CUDA graph can advance it.
  int64_t stamp;           // [rust: i64] This is the time if there is no clock.
  uint64_t num_held;       // The rows of this many earlier stamps must stay.

  __device__ int64_t now() const { return clock.exists() ? clock[0] : stamp; }

  __device__ void touch(uint32_t location) const {
    if (locks.exists() && stamps[location] != now()) ++locks[location];
    if (stamps.exists()) stamps[location] = now();
  }

  __device__ int64_t count_of(int64_t row) const { return counts.has(row) ? counts[row] : 0; }

  // Returns the worth of a way that holds this row. The way of the least worth goes first.
  __device__ int64_t worth(uint32_t location, int64_t row) const {
    if (locks.exists() && locks[location] > 0) return kMustStay;
    if (row < 0) return INT64_MIN;
    if (stamps.exists() && uint64_t(now()) - stamps[location] <= num_held) return kMustStay;
    return counts.exists() ? count_of(row) : stamps[location];
  }
};

}  // namespace serrate::embedding
