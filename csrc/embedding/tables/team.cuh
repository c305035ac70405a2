// A team of threads owns a row, and each member eight of its columns.
//
// A row of 16 takes two lanes, one of 256 a warp, and one of 8192 a block of 1024 threads.
#pragma once

#include "common/access.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"

namespace serrate::embedding {

constexpr int kColumnsPerMember = 8;  // [rust]
constexpr int kMaxTeamSize = 1024;    // [rust]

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
  template <int Count, class Combine>
  __device__ void reduce_in_warp(float (&values)[Count], Combine combine) const {
#pragma unroll 1
    for (uint32_t distance = min(size(), kWarpSize) / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& value : values) {
        value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
      }
    }
  }

  // Gives every member of the team the same bits. The whole block calls this.
  template <class Combine>
  __device__ float reduce(float value, Combine combine) const {
    float own[] = {value};
    reduce_in_warp(own, combine);
    if (size() <= kWarpSize) return own[0];

    float* of_warps = exchange(own[0]) + (threadIdx.x - member()) / kWarpSize;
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

// Some teams of one warp, which take turns at the terms of one sum.
struct Crew {
  Team team;
  uint32_t shift = 0;  // The crew has 2^shift teams.

  __host__ __device__ uint32_t threads_shift() const { return team.shift + shift; }
  __device__ uint32_t size() const { return 1 << shift; }
  __device__ uint32_t rank() const { return threadIdx.x >> team.shift & (size() - 1); }

  // Gives every team the sums over all. The whole crew calls this.
  template <int Count>
  __device__ void add_up(float (&sums)[Count]) const {
    if (shift == 0) return;
    const uint32_t num_lanes = 1 << threads_shift();
    const uint32_t lanes = kWholeWarp >> (kWarpSize - num_lanes)
                                             << (threadIdx.x % kWarpSize & -num_lanes);
#pragma unroll 1
    for (uint32_t distance = team.size(); distance < num_lanes; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(lanes, sum, distance);
    }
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
  uint32_t dim;               // It is zero for a team that has no row.
  uint32_t first_vector = 0;  // A team that is too small for a row takes a part at a time.

  // The number within the row of this member's vector `p`.
  __device__ uint32_t index_of(int p) const {
    return first_vector + (p << team.shift) + team.member();
  }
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
