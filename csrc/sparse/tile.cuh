// Splits the items of a list of segments into equal tiles, one for each block, and finds each
// item's segment.
#pragma once

#include "common/divisor.cuh"
#include "common/segment_map.cuh"

namespace serrate::sparse {

constexpr int kTileThreads = kMapThreads;

constexpr int kIdsPerThread = 4;
constexpr int kIdsPerTile = kTileThreads * kIdsPerThread;

inline Grid grid_of_ids(const Indices& ids) {
  return {ceil_div(ids.size, kIdsPerTile), kTileThreads};
}

// Calls `visit(position, id, bag)` for each id in the block's tile. For an id outside all bags,
// `is_real(bag, offsets)` is false. The whole block calls this, once.
template <class Visit>
__device__ void for_each_id(const Indices& ids, const Indices& offsets, Visit visit) {
  const int64_t first = int64_t{blockIdx.x} * kIdsPerTile;
  const int64_t last = min(first + kIdsPerTile, ids.size) - 1;
  const auto index_in_tile = [](int i) { return i * kTileThreads + threadIdx.x; };
  int64_t loaded[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) loaded[i] = ids[min(first + index_in_tile(i), last)];
  const SegmentMap<kIdsPerThread> bags(first, offsets, segments_between(first, last, offsets));
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    if (first + index_in_tile(i) <= last)
      visit(first + index_in_tile(i), loaded[i], bags[index_in_tile(i)]);
  }
}

}  // namespace serrate::sparse
