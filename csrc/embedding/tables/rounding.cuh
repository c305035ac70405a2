// Rounds up or down at random, so that on average even the smallest update counts.
#pragma once

#include "embedding/tables/format.cuh"
#include "embedding/tables/team.cuh"

namespace serrate::embedding {

// Sixteen random bits for each column. They depend on the seed, the row and the column alone.
struct Noise {
  uint64_t of_row;

  // This is SplitMix64's output number `row`.
  __device__ static Noise for_row(uint64_t seed, uint64_t row) {
    uint64_t bits = seed + row * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return {bits ^ bits >> 31};
  }

  // A key would not do here, because it changes when an earlier table grows.
  __device__ static Noise for_row(uint64_t seed, uint64_t table, uint64_t row) {
    return for_row(seed, table << 48 | row);
  }

  // A column's bits are the upper half of its word, where one instruction can shift and add them.
  template <int N>
  __device__ Eight<uint32_t> of(Slice<N> slice) const {
    Eight<uint32_t> words;
#pragma unroll
    for (int i = 0; i < kColumnsPerMember; ++i) {
      const uint32_t index = slice.index_of(i / N);
      const uint32_t group = N == 4 ? index : index / 4, column = N == 4 ? i % 4 : index % 4;
      const uint2 bits = of_group(group);
      words.at[i] = (column < 2 ? bits.x : bits.y) << (column % 2 ? 0 : 16);
    }
    return words;
  }

 private:
  // Two rounds of Philox give four columns their bits. The rounds only permute the row's bits, so
  // each column's are as uniform as those.
  __device__ uint2 of_group(uint32_t group) const {
    uint32_t left = uint32_t(of_row) + group * 0x9e3779b9, right = of_row >> 32;
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const uint32_t high = __umulhi(left, 0xd256d193), low = left * 0xd256d193;
      left = high ^ right, right = low;
    }
    return {left, right};
  }
};

// Rounds to a multiple of 2^Bits units in the last place.
template <int Bits>
__device__ float drop_bits(uint32_t bits, uint32_t noise) {
  return __uint_as_float((bits + (noise >> (32 - Bits))) >> Bits << Bits);
}

template <class Scalar>
__device__ Scalar round_randomly(float value, uint32_t noise) {
  if constexpr (std::is_same_v<Scalar, __half>) {
    // At this scale, the subnormals of float16 are subnormals of float32. A product that is NaN has
    // all bits set but the sign, and the noise must not carry into that.
    const int32_t scaled = min(__float_as_int(value * 0x1p-112f), 0x7fc00000);
    return drop_bits<13>(scaled, noise) * 0x1p112f;
  } else {
    return isnan(value) ? value : drop_bits<16>(__float_as_uint(value), noise);
  }
}

// Returns a number between -0.5 and 0.5, to add before rounding to the nearest integer.
__device__ inline float dither(uint32_t noise) { return ((noise >> 16) + 0.5f) * 0x1p-16f - 0.5f; }

}  // namespace serrate::embedding
