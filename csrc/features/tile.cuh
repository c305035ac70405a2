// The part of one column that a block transforms.
#pragma once

#include "common/access.cuh"
#include "common/launch.cuh"

namespace serrate::features {

constexpr int kTileThreads = 256;

// A tile has up to N items for each thread. A thread's `i`th item is at `position(i)`, so that a
// warp's accesses coalesce.
//
// At least `MinBlocks` blocks must fit on one multiprocessor, which limits a thread's registers.
// With 0, the compiler chooses.
template <int N, int MinBlocks = 0>
struct Tile {
  static constexpr int kMinBlocks = MinBlocks;
  static constexpr int kPerThread = N;
  static constexpr int kSize = N * kTileThreads;

  static int64_t count_for(int64_t column_size) { return ceil_div(column_size, kSize); }

  const char* input;  // The address of the tile's first item.
  int64_t stride_bytes;
  void* output;   // The start of the whole output.
  int64_t first;  // The index of the tile's first result in the output.
  int size;

  __device__ static int position(int i) { return i * kTileThreads + threadIdx.x; }

  __device__ bool has(int i) const { return position(i) < size; }

  // Loads the thread's items, with zeros for those past the tile's end.
  template <class T>
  __device__ void read(T (&values)[N]) const {
    const char* address = input + threadIdx.x * stride_bytes;
#pragma unroll
    for (int i = 0; i < N; ++i, address += kTileThreads * stride_bytes)
      values[i] = load_or_zeros<T>(has(i), address);
  }

  template <class T>
  __device__ T* results() const {
    return static_cast<T*>(output) + first;
  }

  // Stores `result_of(i)` for each item. It calls `result_of` past the tile's end too, which saves
  // a branch.
  template <class T, class ResultOf>
  __device__ void write(ResultOf result_of, int64_t shift = 0) const {
    T* const target = results<T>() + shift + threadIdx.x;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T result = result_of(i);
      if (has(i)) store_streaming(target + i * kTileThreads, result);
    }
  }
};

}  // namespace serrate::features
