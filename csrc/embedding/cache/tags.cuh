// The layout of the row cache, which is FBGEMM's: sets of 32 ways, so that a lane can own a way.
// A row may only be in one set, and its location is `set * kWays + way`.
#pragma once

#include "common/access.cuh"
#include "common/divisor.cuh"
#include "common/hash.cuh"
#include "embedding/batch/rows.cuh"

namespace serrate::embedding {

constexpr int kWays = 32;       // [rust]
constexpr int kCacheMiss = -1;  // [rust: i32] This is the location of a row that the cache lacks.

// The row in each way, for a kernel that changes none.
struct TagMatrix {      // [rust]
  const int64_t* rows;  // They are `[sets, ways]`, contiguous and aligned to 16 bytes.
  Divisor num_sets;

  __device__ uint32_t set_of(uint64_t row) const { return num_sets.narrow_remainder(mix(row)); }

  // Returns a bit for each way of the set that holds the row.
  __device__ uint32_t ways_with(int64_t row, uint32_t set) const {
    uint32_t ways = 0;
#pragma unroll 8
    for (int way = 0; way < kWays; way += 2) {
      const auto pair = load<Vector<int64_t, 2>>(rows + size_t{set} * kWays + way);
      ways |= (uint32_t{pair.at[0] == row} | uint32_t{pair.at[1] == row} << 1) << way;
    }
    return ways;
  }

  __device__ int32_t locate(int64_t row) const {
    if (row < 0) return kCacheMiss;
    const uint32_t set = set_of(row), ways = ways_with(row, set);
    return ways ? int32_t(set * kWays) + __ffs(ways) - 1 : kCacheMiss;
  }
};

// A tensor of any strides that the cache writes in place: a value for each location, or a vector.
template <class T>
struct Strided {  // [rust]
  T* data;
  uint64_t set_stride;
  uint64_t way_stride;
  uint64_t size;

  __device__ bool exists() const { return size > 0; }
  __device__ bool has(uint64_t index) const { return index < size; }

  __device__ T& operator[](uint64_t index) const {
    return data[index / kWays * set_stride + index % kWays * way_stride];
  }
};

}  // namespace serrate::embedding
