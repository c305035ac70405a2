// Reductions and scans across the lanes of a warp. The whole warp calls them.
#pragma once

#include "common/launch.cuh"

namespace serrate {

constexpr uint32_t kWarpShift = 5;
static_assert(1 << kWarpShift == kWarpSize);

template <class T, class Combine>
__device__ T reduce_in_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

template <class T>
__device__ T sum_in_warp(T value) {
  return reduce_in_warp(value, [](T left, T right) { return left + right; });
}

__device__ inline uint32_t max_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  return reduce_in_warp(value, [](uint32_t left, uint32_t right) { return max(left, right); });
#endif
}

// Tells the compiler that all lanes have this value, which spares them many instructions.
__device__ inline uint32_t uniform(uint32_t value) { return max_in_warp(value); }

// Returns the sum over this lane and those before it.
__device__ inline uint32_t inclusive_sum_in_warp(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t before = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += before;
  }
  return value;
}

}  // namespace serrate
