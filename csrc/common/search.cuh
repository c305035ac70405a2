// Finds the segment that an item belongs to.
//
// Offsets [2, 3, 3, 6] have the segments 0, 1 and 2. Here they also have a segment -1, with the
// items before 2, and a segment 3, with those from 6 on, so that every item has one. Whatever the
// offsets hold, a search ends, and ends in one of those.
#pragma once

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate {

// Whether a segment is one that the offsets have, and not one of the two around them.
__device__ inline bool is_real(int64_t segment, const Indices& offsets) {
  return segment >= 0 && segment < offsets.size - 1;
}

// The segments first..last, among which one thread searches.
struct SegmentRange {
  int64_t first;
  int64_t last;

  __device__ static SegmentRange all(const Indices& offsets) { return {-1, offsets.size - 1}; }

  template <class Offsets>
  __device__ int64_t find(int64_t item, const Offsets& offsets) const {
    int64_t low = first, high = last;
    while (low < high) {
      const int64_t middle = (low + high + 1) >> 1;
      if (offsets[middle] <= item) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// Finds an item's segment, probing 32 offsets at a time. The whole warp calls this.
__device__ inline int64_t find_as_warp(int64_t item, const Indices& offsets) {
  const int lane = threadIdx.x % kWarpSize;
  int64_t low = -1;
  for (int64_t num_above = offsets.size; num_above > 0;) {
    const int64_t step = (num_above + kWarpSize - 1) >> 5;
    const int64_t probe = (lane + 1) * step;
    const bool has_started = probe <= num_above && offsets[low + probe] <= item;
    const int64_t passed = __popc(__ballot_sync(kWholeWarp, has_started)) * step;
    low += passed;
    num_above = min(step - 1, num_above - passed);
  }
  return low;
}

}  // namespace serrate
