// A table of the powers of a constant, modulo 2^64.
#pragma once

#include "common/access.cuh"

namespace serrate::features {

template <uint64_t Base>
struct Powers {
  static constexpr int kCount = 20;  // This many powers of ten fit in 64 bits.

  uint64_t at[kCount] = {1};

  constexpr Powers() {
    for (int i = 1; i < kCount; ++i) at[i] = Base * at[i - 1];
  }
};

// The table is in global memory, because constant memory serves a warp one address at a time.
template <uint64_t Base>
__device__ const Powers<Base> kPowers;

template <uint64_t Base>
__device__ uint64_t power(int exponent) {
  return load<uint64_t>(&kPowers<Base>.at[exponent]);
}

}  // namespace serrate::features
