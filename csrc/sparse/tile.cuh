// A block's equal share of the items of some segments, and which segment each is in.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/access.cuh"
#include "common/divisor.cuh"
#include "common/search.cuh"

namespace serrate::sparse {

constexpr int kTileThreads = 256;

// The segments of a tile's first and last item. The whole block calls this, once.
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

// The segment of each item of a tile, among fewer than 2^32.
//
// A search for each item would be a chain of ten loads. Here each segment marks the item at which
// it begins, and a running maximum carries the marks forward.
template <int ItemsPerThread>
class Owners {
 public:
  // The whole block calls this, once.
  __device__ Owners(int64_t first_item, const Indices& offsets, const SegmentRange& range)
      : first_segment_(range.first) {
    using Scan = cub::BlockScan<uint32_t, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    Marks& own = table()[threadIdx.x];
    own = {};
    __syncthreads();

    constexpr int kInFlight = 4;
    const int64_t last = range.last - range.first;
    for (int64_t base = 1 + threadIdx.x; base <= last; base += kInFlight * kTileThreads) {
      const auto segment = [&](int i) { return min(base + i * kTileThreads, last); };
      uint64_t starts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) starts[i] = offsets[range.first + segment(i)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint64_t item = starts[i] - first_item;
        if (base + i * kTileThreads <= last && item < kTileThreads * ItemsPerThread) {
          atomicMax(&at(item), segment(i));
        }
      }
    }
    __syncthreads();

    Marks marks = own;
    Scan(storage).InclusiveScan(marks.at, marks.at,
                                [](uint32_t a, uint32_t b) { return max(a, b); });
    own = marks;
    __syncthreads();
  }

  // Counted from the tile's first item.
  __device__ int64_t operator[](uint32_t item) const { return first_segment_ + at(item); }

 private:
  using Marks = Vector<uint32_t, ItemsPerThread>;

  __device__ static Marks* table() {
    __shared__ Marks marks[kTileThreads];
    return marks;
  }

  __device__ static uint32_t& at(uint32_t item) {
    return reinterpret_cast<uint32_t*>(table())[item];
  }

  int64_t first_segment_;
};

constexpr int kIdsPerThread = 4;
constexpr int kIdsPerTile = kTileThreads * kIdsPerThread;

inline Grid grid_of_ids(const Indices& ids) {
  return {ceil_div(ids.size, kIdsPerTile), kTileThreads};
}

// Calls `visit(position, id, bag)` for the block's tile of the ids. The bag may be one that is not
// real. The whole block calls this, once.
template <class Visit>
__device__ void for_each_id(const Indices& ids, const Indices& offsets, Visit visit) {
  const int64_t first = int64_t{blockIdx.x} * kIdsPerTile;
  const int64_t last = min(first + kIdsPerTile, ids.size) - 1;
  const auto place = [](int i) { return i * kTileThreads + threadIdx.x; };
  int64_t own[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) own[i] = ids[min(first + place(i), last)];
  const Owners<kIdsPerThread> bags(first, offsets, segments_between(first, last, offsets));
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    if (first + place(i) <= last) visit(first + place(i), own[i], bags[place(i)]);
  }
}

}  // namespace serrate::sparse
