// The layout of the row cache, which is FBGEMM's: sets of 32 ways, so that a lane can own a way.
// A row may only be in one set, and its location is `set * kWays + way`.
#pragma once

#include "common/divisor.cuh"

namespace serrate::embedding {

constexpr int kWays = 32;
constexpr int kCacheMiss = -1;

// MurmurHash3's finaliser.
__device__ inline uint32_t set_of(uint64_t row, const Divisor& num_sets) {
  row = (row ^ row >> 33) * 0xff51afd7ed558ccd;
  row = (row ^ row >> 33) * 0xc4ceb9fe1a85ec53;
  return num_sets.narrow_remainder(row ^ row >> 33);
}

}  // namespace serrate::embedding
