// Finds the bag of every id.
//
// A block owns a tile of ids, whatever bags they are in. Two warps search for the bags of its first
// and its last id, and every thread then searches between those.
#pragma once

#include "common/search.cuh"

namespace serrate::embedding {

struct IdTiles {
  static constexpr int kThreads = 256;
  static constexpr int kIdsPerThread = 4;
  static constexpr int kTileSize = kThreads * kIdsPerThread;

  static Grid grid_for(const Indices& ids) { return {ceil_div(ids.size, kTileSize), kThreads}; }

  // Calls `visit(position, id, bag)`. The bag of an id outside all bags is not `is_real`.
  template <class Visit>
  __device__ static void for_each(const Indices& ids, const Indices& offsets, Visit visit) {
    __shared__ SegmentRange range;
    __shared__ int32_t starts[kTileSize];  // The bags after the first begin here in the tile.
    const int64_t first = int64_t{blockIdx.x} * kTileSize;
    const int size = min(ids.size - first, int64_t{kTileSize});

    int64_t values[kIdsPerThread];
#pragma unroll
    for (int i = 0; i < kIdsPerThread; ++i) {
      values[i] = ids[first + min(i * kThreads + int(threadIdx.x), size - 1)];
    }
    if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
      const int64_t bag = find_as_warp(first + warp * (size - 1), offsets);
      if (threadIdx.x % kWarpSize == 0) (warp ? range.last : range.first) = bag;
    }
    __syncthreads();

    // Unless many bags are empty, the search runs in shared memory, and in 32 bits.
    const int64_t num_starts = range.last - range.first;
    const bool are_staged = num_starts <= kTileSize;
    for (int i = threadIdx.x; are_staged && i < num_starts; i += kThreads) {
      starts[i] = clamp(offsets[range.first + 1 + i], first + size) - first;
    }
    __syncthreads();
    const int first_step = are_staged && num_starts > 0 ? 1 << (31 - __clz(num_starts)) : 0;
    int passed[kIdsPerThread] = {};
    for (int step = first_step; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kIdsPerThread; ++i) {
        const int probe = min(passed[i] + step, int(num_starts));
        if (starts[probe - 1] <= i * kThreads + int(threadIdx.x)) passed[i] = probe;
      }
    }
#pragma unroll
    for (int i = 0; i < kIdsPerThread; ++i) {
      const int64_t position = first + i * kThreads + threadIdx.x;
      if (position >= ids.size) return;
      const int64_t bag = are_staged ? range.first + passed[i] : range.find(position, offsets);
      visit(position, values[i], bag);
    }
  }
};

}  // namespace serrate::embedding
