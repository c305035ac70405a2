// Finds the segment of each item in a block's tile.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/access.cuh"
#include "common/search.cuh"

namespace serrate {

constexpr int kMapThreads = 256;

// Finds the segments of a tile's first and last item. The whole block calls this, once.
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

// Maps each item of a tile to its segment. There must be fewer than 2^32 segments.
//
// A binary search for each item would be a chain of ten loads. Instead, each segment marks the item
// at which it begins, and a running maximum carries the marks forward.
template <int ItemsPerThread>
class SegmentMap {
 public:
  // The whole block calls this, once.
  __device__ SegmentMap(int64_t first_item, const Indices& offsets, const SegmentRange& range)
      : first_segment_(range.first) {
    using Scan = cub::BlockScan<uint32_t, kMapThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    Marks& own = all_marks()[threadIdx.x];
    own = {};
    __syncthreads();

    constexpr int kInFlight = 4;
    const int64_t last = range.last - range.first;
    for (int64_t base = 1 + threadIdx.x; base <= last; base += kInFlight * kMapThreads) {
      const auto segment = [&](int i) { return min(base + i * kMapThreads, last); };
      uint64_t starts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) starts[i] = offsets[range.first + segment(i)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint64_t item = starts[i] - first_item;
        if (base + i * kMapThreads <= last && item < kMapThreads * ItemsPerThread) {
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

  // `item` counts from the tile's first item.
  __device__ int64_t operator[](uint32_t item) const { return first_segment_ + at(item); }

 private:
  using Marks = Vector<uint32_t, ItemsPerThread>;

  __device__ static Marks* all_marks() {
    __shared__ Marks marks[kMapThreads];
    return marks;
  }

  __device__ static uint32_t& at(uint32_t item) {
    return reinterpret_cast<uint32_t*>(all_marks())[item];
  }

  int64_t first_segment_;
};

}  // namespace serrate
