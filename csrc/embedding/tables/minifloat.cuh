// Floats of a few bits, which have neither infinity nor NaN. FBGEMM calls those of 8 bits HFP8.
#pragma once

#include <cstdint>

namespace serrate::embedding {

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

// A code is a sign bit, an exponent and a fraction. An exponent of zero marks a subnormal.
struct Minifloat {  // [rust: Default]
  int32_t fraction_bits;
  int32_t bias;  // It is from 0 to 120.

  // The code's bits, put in a float32's places, are its value but for the bias.
  template <int Bits = 8>
  __device__ float decode(uint32_t code) const {
    const uint32_t sign = code >> (Bits - 1) << 31, magnitude = code & ((1 << (Bits - 1)) - 1);
    return __fmul_rn(__uint_as_float(sign | magnitude << (23 - fraction_bits)),
                     power_of_two(127 - bias));
  }

  // Rounds to the nearest with ties to even. NaN and all beyond `largest` become that.
  __device__ uint32_t encode(float value, float largest) const {
    const float size = fminf(fabsf(value), largest);
    const uint32_t dropped = 23 - fraction_bits,
                   bits = __float_as_uint(size) - ((127 - bias) << 23);
    const uint32_t normal = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    // The addition rounds to an integer, and leaves it in the low bits.
    const float subnormal = fmaf(size, power_of_two(bias - 1 + fraction_bits), 0x1p23f);
    const uint32_t code = size < power_of_two(1 - bias) ? __float_as_uint(subnormal) & 255 : normal;
    return __float_as_uint(value) >> 31 << 7 | min(code, 127u);
  }
};

}  // namespace serrate::embedding
