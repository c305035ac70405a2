// Rounds up or down at random, so that on average even the smallest update counts.
#pragma once

#include "embedding/tables/format.cuh"
#include "embedding/tables/team.cuh"

namespace serrate::embedding {

// Sixteen random bits for each column. They depend on the seed, the row and the column alone.
struct Noise {
  uint64_t of_row;

  __device__ static Noise for_row(uint64_t seed, uint64_t row) { return {mix(seed, row)}; }

  template <int N>
  __device__ Eight<uint16_t> of(Slice<N> slice) const {
    Word<sizeof(uint16_t) * N> vectors[Slice<N>::kVectors];
#pragma unroll
    for (int p = 0; p < Slice<N>::kVectors; ++p) {
      const uint32_t index = slice.index_of(p);
      if constexpr (N == 4) vectors[p] = bit_cast<uint2>(mix(of_row, index));
      if constexpr (N == 1) vectors[p] = mix(of_row, index / 4) >> index % 4 * 16;
    }
    return bit_cast<Eight<uint16_t>>(vectors);
  }

 private:
  // Returns SplitMix64's output number `index`.
  __device__ static uint64_t mix(uint64_t seed, uint64_t index) {
    uint64_t bits = seed + index * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
};

// Rounds to a multiple of 2^Bits units in the last place.
template <int Bits>
__device__ float drop_bits(float value, uint32_t noise) {
  constexpr uint32_t kDropped = (1 << Bits) - 1;
  return isnan(value) ? value
                      : __uint_as_float((__float_as_uint(value) + (noise & kDropped)) & ~kDropped);
}

template <class Scalar>
__device__ Scalar round_randomly(float value, uint32_t noise) {
  if constexpr (std::is_same_v<Scalar, __half>) {
    // Subnormals are as far apart as the smallest normal numbers, so they are rounded among those.
    const float lift = fabsf(value) < 0x1p-14f ? copysignf(0x1p-14f, value) : 0;
    return drop_bits<13>(value + lift, noise) - lift;
  } else {
    return drop_bits<16>(value, noise);
  }
}

// Returns a number between -0.5 and 0.5, to add before rounding to the nearest integer.
__device__ inline float dither(uint32_t noise) { return (noise + 0.5f) * 0x1p-16f - 0.5f; }

}  // namespace serrate::embedding
