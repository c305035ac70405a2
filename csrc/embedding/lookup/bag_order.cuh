// Sorts a block's bags roughly by length, longest first.
//
// Bags that share a warp all take as long as the longest of them, so they had better be alike. And
// if the long ones start first, the short ones fill the gaps at the end.
#pragma once

#include "embedding/lookup/assignment.cuh"

namespace serrate::embedding {

// A counting sort with a class for each lane. The long bags come first, and each further class
// spans half an octave of lengths.
struct BagOrder {
  uint32_t class_sizes[kWarpSize];
  uint8_t bags[kMaxBagsPerBlock];

  __device__ uint32_t num_long() const { return class_sizes[0]; }

  // A whole warp calls this, at least one barrier before the sort.
  __device__ void clear() { class_sizes[threadIdx.x % kWarpSize] = 0; }

  // The whole block calls this.
  template <int Threads>
  __device__ void sort(const int64_t* offsets, uint32_t count, int64_t longest_short_bag) {
    constexpr int kPerThread = kMaxBagsPerBlock / Threads;
    uint32_t classes[kPerThread] = {}, ranks[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (const uint32_t bag = i * Threads + threadIdx.x; bag < count) {
        const int64_t length = offsets[bag + 1] - offsets[bag];
        if (length <= longest_short_bag) classes[i] = class_of_short(length);
        ranks[i] = atomicAdd(&class_sizes[classes[i]], 1);
      }
    }
    __syncthreads();
    const uint32_t start = start_of_class();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const uint32_t first = __shfl_sync(kWholeWarp, start, classes[i]);
      if (const uint32_t bag = i * Threads + threadIdx.x; bag < count) bags[first + ranks[i]] = bag;
    }
    __syncthreads();
  }

 private:
  // The classes go from 31 for an empty bag down to 1. A float's top bits are a logarithm.
  __device__ static uint32_t class_of_short(int64_t length) {
    const float size = static_cast<uint32_t>(clamp(length, INT16_MAX)) + 1;
    return kWarpSize - 1 - ((__float_as_uint(size) - __float_as_uint(1)) >> 22);
  }

  // Returns the first rank of the class that has this lane's number.
  __device__ uint32_t start_of_class() const {
    const uint32_t lane = threadIdx.x % kWarpSize, size = class_sizes[lane];
    return inclusive_sum_in_warp(size) - size;
  }
};

}  // namespace serrate::embedding
