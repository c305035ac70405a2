// Finds the bag of every id.
//
// A block owns a tile of ids, whatever bags they are in. Two warps search for the bags of its first
// and its last id. Each bag between those *marks* its first id, and any that begins a group of 32.
// Then an id's bag is the last mark before it in its group, which one vote finds.
#pragma once

#include <algorithm>

#include "common/access.cuh"
#include "common/search.cuh"

namespace serrate::embedding {

// There are fewer than 2^31 ids, and fewer than 2^32 - 1 bags.
struct IdTiles {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 5;
  static constexpr int kIdsInFlight = 4;
  static constexpr int kRoundSize = kThreads * kIdsInFlight;
  static constexpr int kMaxRounds = 6;
  // An id before the first bag has this one. An id after the last has the number of bags.
  static constexpr uint32_t kBeforeAllBags = UINT32_MAX;

  int size;

  // The searches are a long chain of waits, so the GPU should run all blocks at once.
  static IdTiles of(const Indices& ids, int64_t num_multiprocessors) {
    const int64_t num_rounds = ceil_div(ids.size, num_multiprocessors * kBlocksPerSm * kRoundSize);
    return {int(std::clamp<int64_t>(num_rounds, 1, kMaxRounds)) * kRoundSize};
  }

  Grid grid_for(const Indices& ids) const { return {ceil_div(ids.size, size), kThreads}; }

  // Calls `visit(position, id, bag, extra)`, once `fetch(position)` has started to read the extra.
  // The whole block calls this.
  template <class Fetch, class Visit>
  __device__ void for_each(const Indices& ids, const Indices& offsets, Fetch fetch,
                           Visit visit) const {
    __shared__ SegmentRange range;
    __shared__ uint32_t marks[kMaxRounds * kRoundSize];  // They count bags from the tile's first.
    const uint32_t first = blockIdx.x * size, end = min(first + size, uint32_t(ids.size));
    for (int i = threadIdx.x * 4; i < size; i += kRoundSize) {
      if (first + i < end) prefetch(ids.data + (first + i) * ids.stride_bytes);
      marks[i] = marks[i + 1] = marks[i + 2] = marks[i + 3] = 0;
    }
    if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
      const int64_t bag = find_as_warp(warp ? end - 1 : first, offsets);
      if (threadIdx.x % kWarpSize == 0) (warp ? range.last : range.first) = bag;
    }
    __syncthreads();
    if (range.last - range.first <= 4 * size) {
      mark(range, offsets, first, end - first, marks);
    } else {
      // Most bags are empty, so each id had better search for its own.
      for (uint32_t i = threadIdx.x; first + i < end; i += kThreads) {
        marks[i] = range.find(first + i, offsets) - range.first;
      }
    }
    __syncthreads();

    const uint32_t first_bag = range.first;
#pragma unroll 1
    for (uint32_t round = first; round < end; round += kRoundSize) {
      int64_t values[kIdsInFlight];
      decltype(fetch(0)) extras[kIdsInFlight];
#pragma unroll
      for (int i = 0; i < kIdsInFlight; ++i) {
        const uint32_t position = min(round + i * kThreads + threadIdx.x, end - 1);
        values[i] = ids[position], extras[i] = fetch(position);
      }
#pragma unroll
      for (int i = 0; i < kIdsInFlight; ++i) {
        const uint32_t position = round + i * kThreads + threadIdx.x;
        const uint32_t bag = first_bag + last_mark(marks[position - first]);
        if (position < end) visit(position, values[i], bag, extras[i]);
      }
    }
  }

 private:
  __device__ static void mark(SegmentRange range, const Indices& offsets, int64_t first, int count,
                              uint32_t* marks) {
    constexpr int kInFlight = 4;
    const int last = range.last - range.first;
    const auto start_of = [&](int bag) -> int {
      const int64_t stated = offsets[range.first + min(bag, last)];
      return bag > last ? count : max(min(stated, first + count), first) - first;
    };
#pragma unroll 1
    for (int own = threadIdx.x + 1; own <= last; own += kInFlight * kThreads) {
      int starts[kInFlight], ends[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        starts[i] = start_of(own + i * kThreads), ends[i] = start_of(own + i * kThreads + 1);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        // Disordered offsets make bags overlap, and the maximum settles that alike each time.
#pragma unroll 1
        for (int id = starts[i]; id < ends[i]; id = (id | (kWarpSize - 1)) + 1) {
          atomicMax(&marks[id], own + i * kThreads);
        }
      }
    }
  }

  // The whole warp calls this.
  __device__ static uint32_t last_mark(uint32_t own) {
    const uint32_t lanes_so_far = kWholeWarp >> (kWarpSize - 1 - threadIdx.x % kWarpSize);
    const uint32_t marked = (__ballot_sync(kWholeWarp, own > 0) & lanes_so_far) | 1;
    return __shfl_sync(kWholeWarp, own, 31 - __clz(marked));
  }
};

}  // namespace serrate::embedding
