// A team of threads owns a row, and each member eight of its columns.
//
// A row of 16 takes two lanes, one of 256 a warp, and one of 8192 a block of 1024 threads.
#pragma once

#include "common/access.cuh"
#include "common/launch.cuh"

namespace serrate::embedding {

constexpr int kColumnsPerMember = 8;  // [rust]
constexpr int kMaxTeamSize = 1024;    // [rust]

// The whole warp calls this.
__device__ inline uint32_t max_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
#endif
}

struct Team {
  uint32_t shift;  // The team has 2^shift members.

  __host__ __device__ static Team for_width(uint32_t dim) {
    uint32_t shift = 0;
    while (kColumnsPerMember << shift < dim) ++shift;
    return {shift};
  }

  __host__ __device__ uint32_t size() const { return 1 << shift; }
  __device__ uint32_t member() const { return threadIdx.x & (size() - 1); }

  // Gives every member in a warp the same bits. The whole warp calls this.
  template <class Combine>
  __device__ float reduce_in_warp(float value, Combine combine) const {
#pragma unroll
    for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < size()) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
    return value;
  }

  // Gives every member of the team the same bits. The whole block calls this.
  template <class Combine>
  __device__ float reduce(float value, Combine combine) const {
    value = reduce_in_warp(value, combine);
    if (size() <= kWarpSize) return value;

    float* of_warps = exchange(value) + (threadIdx.x - member()) / kWarpSize;
    value = of_warps[0];
#pragma unroll 1
    for (uint32_t warp = 1; warp < size() / kWarpSize; ++warp) {
      value = combine(value, of_warps[warp]);
    }
    return value;
  }

 private:
  __device__ static float* exchange(float value) {
    __shared__ float of_warps[kMaxTeamSize / kWarpSize];
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return of_warps;
  }
};

// One value for each of a member's columns.
template <class T>
struct Eight {
  T at[kColumnsPerMember];
};

// A member's columns. The members take the row's vectors of N in turn, and N divides the width.
template <int N>
struct Slice {
  static constexpr int kVectors = kColumnsPerMember / N;

  // The columns stay as they come from memory, so that nothing waits for a load to unpack it.
  template <class T>
  struct Packed {
    Word<sizeof(T) * N> vectors[kVectors] = {};

    __device__ Eight<T> unpack() const { return bit_cast<Eight<T>>(vectors); }
  };

  Team team;
  uint32_t dim;  // It is zero for a team that has no row.

  // The number within the row of this member's vector `p`.
  __device__ uint32_t index_of(int p) const { return (p << team.shift) + team.member(); }
  __device__ bool has(int p) const { return index_of(p) * N < dim; }

  // Leaves alone the vectors that the row lacks. `load_vector` chooses the cache policy.
  template <class T, class Load>
  __device__ void read(const T* row, Packed<T>& packed, Load load_vector) const {
    const auto* vectors = reinterpret_cast<const Word<sizeof(T) * N>*>(row);
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      if (has(p)) packed.vectors[p] = load_vector(vectors + index_of(p));
    }
  }

  // Stores `value(i)` in each of the eight columns.
  template <class T, class Value>
  __device__ void write(T* row, Value value) const {
#pragma unroll
    for (int p = 0; p < kVectors; ++p) {
      Vector<T, N> vector;
#pragma unroll
      for (int j = 0; j < N; ++j) vector.at[j] = value(p * N + j);
      if (has(p)) store_streaming(reinterpret_cast<Vector<T, N>*>(row) + index_of(p), vector);
    }
  }
};

}  // namespace serrate::embedding
