// A block's share of one column.
#pragma once

#include "common/access.cuh"
#include "common/launch.cuh"

namespace serrate::features {

constexpr int kTileThreads = 256;

// Up to N items for each thread. Its `i`th is at `position(i)`, so a warp's accesses coalesce.
//
// `Resident` blocks must fit one multiprocessor, which bounds the registers. 0 lets the compiler
// pick.
template <int N, int Resident = 0>
struct Tile {
  static constexpr int kResident = Resident;
  static constexpr int kPerThread = N;
  static constexpr int kSize = N * kTileThreads;

  static int64_t count_for(int64_t column_size) { return ceil_div(column_size, kSize); }

  const char* input;  // the first item
  int64_t stride_bytes;
  void* output;   // the whole of it
  int64_t first;  // in the output
  int size;

  __device__ static int position(int i) { return i * kTileThreads + threadIdx.x; }

  __device__ bool has(int i) const { return position(i) < size; }

  // Zeros past the end.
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

  // Stores `result_of(i)` for each item. It is computed past the end too, which saves a branch.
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
