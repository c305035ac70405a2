// Finds the segments of a block's items.
#pragma once

#include "common/divisor.cuh"
#include "common/search.cuh"

namespace serrate::sparse {

// Two warps search for the block's first and last item, so that all other searches are short, and
// stay in the cache. The whole block calls this, once.
__device__ inline SegmentRange segments_between(int64_t first, int64_t last,
                                                const Indices& offsets) {
  __shared__ int64_t found[2];
  if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
    const int64_t segment = find_as_warp(warp == 0 ? first : last, offsets);
    if (threadIdx.x % kWarpSize == 0) found[warp] = segment;
  }
  __syncthreads();
  return {found[0], found[1]};
}

constexpr int kBagThreads = 256;
constexpr int kIdsPerThread = 4;
constexpr int kIdsPerBlock = kBagThreads * kIdsPerThread;

inline Grid grid_of_ids(const Indices& ids) {
  return {ceil_div(ids.size, kIdsPerBlock), kBagThreads};
}

// Calls `visit(position, id, bag)` for the block's equal share of the ids. The bag may be one that
// is not real. The whole block calls this, once.
template <class Visit>
__device__ void for_each_id(const Indices& ids, const Indices& offsets, Visit visit) {
  const int64_t first = int64_t{blockIdx.x} * kIdsPerBlock;
  const int64_t last = min(first + kIdsPerBlock, ids.size) - 1;
  const auto position = [&](int i) { return first + i * kBagThreads + threadIdx.x; };
  int64_t own[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) own[i] = ids[min(position(i), last)];
  const SegmentRange range = segments_between(first, last, offsets);
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    if (position(i) <= last) visit(position(i), own[i], range.find(position(i), offsets));
  }
}

}  // namespace serrate::sparse
