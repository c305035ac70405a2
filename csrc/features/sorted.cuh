// A column's boundaries or masks, and the search through them.
#pragma once

#include "common/indices.cuh"
#include "features/tile.cuh"

namespace serrate::features {

struct Sorted {
  const void* items;
  uint32_t size;  // below 2^31
  // In a packed call, where each column's items begin. Those then have 8 bytes.
  const int64_t* offsets;

  __device__ Sorted of_column(uint32_t column) const {
    const int64_t start = clamp(load<int64_t>(offsets + column), size);
    const int64_t end = max(clamp(load<int64_t>(offsets + column + 1), size), start);
    return {static_cast<const int64_t*>(items) + start, uint32_t(end - start)};
  }

  template <class T>
  __device__ T at(uint32_t index) const {
    return load<T>(static_cast<const T*>(items) + index);
  }
};

static_assert(sizeof(Sorted) == 24);

// Calls `use` with `key_at`, or with its like on a copy in shared memory if the keys fit there.
template <uint32_t Capacity, class KeyAt, class Use>
__device__ void with_staged(KeyAt key_at, uint32_t size, Use use) {
  if (size > Capacity) return use(key_at);
  __shared__ decltype(key_at(0)) staged[Capacity];
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < size; i += kTileThreads) staged[i] = key_at(i);
  __syncthreads();
  use([&](uint32_t index) { return staged[index]; });
}

// For each value, the number of keys that it is not below. The searches run side by side, which
// hides their latency. They probe where `std::upper_bound` would, so that even unsorted keys give
// RecIS's answer.
template <class KeyAt, class T, int N>
__device__ void upper_bounds(KeyAt key_at, uint32_t size, const T (&values)[N],
                             uint32_t (&low)[N]) {
  uint32_t high[N];
#pragma unroll
  for (int i = 0; i < N; ++i) low[i] = 0, high[i] = size;
  const auto probe = [&](int i) {
    const uint32_t middle = (low[i] + high[i]) / 2;
    const bool is_below = values[i] < key_at(middle);
    high[i] = is_below ? middle : high[i];
    low[i] = is_below ? low[i] : middle + 1;
  };
  // While the shortest range that a search can have left is not empty, none needs a check.
#pragma unroll 1
  for (uint32_t shortest = size; shortest > 0; shortest = (shortest - 1) / 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) probe(i);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (low[i] < high[i]) probe(i);
  }
}

}  // namespace serrate::features
