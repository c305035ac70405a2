// A column's sorted boundaries or masks, and the binary search through them.
#pragma once

#include "common/indices.cuh"
#include "features/tile.cuh"

namespace serrate::features {

struct SortedList {  // [rust]
  const void* items;
  uint32_t size;  // The size is below 2^31.
  // A packed call has the 8-byte items of all columns, and these offsets say where each column's
  // begin. Other calls pass null.
  const int64_t* offsets;

  __device__ SortedList of_column(uint32_t column) const {
    const int64_t start = clamp(load<int64_t>(offsets + column), size);
    const int64_t end = max(clamp(load<int64_t>(offsets + column + 1), size), start);
    return {static_cast<const int64_t*>(items) + start, uint32_t(end - start)};
  }

  template <class T>
  __device__ T at(uint32_t index) const {
    return load<T>(static_cast<const T*>(items) + index);
  }
};

// Calls `use` with a function from an index to its key. The function reads a copy of the keys in
// shared memory if they fit there, and is `key_at` otherwise.
template <uint32_t Capacity, class KeyAt, class Use>
__device__ void with_shared_copy(KeyAt key_at, uint32_t size, Use use) {
  if (size > Capacity) return use(key_at);
  __shared__ decltype(key_at(0)) staged[Capacity];
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < size; i += kTileThreads) staged[i] = key_at(i);
  __syncthreads();
  use([&](uint32_t index) { return staged[index]; });
}

// Counts, for each value, the keys that are not above it. The N searches are interleaved, which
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
  // No search needs a bounds check until the shortest range that could remain is empty.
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
