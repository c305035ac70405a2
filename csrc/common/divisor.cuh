// Division by a value known ahead of time. A GPU has no divide instruction: a 64-bit `/` costs
// about a hundred instructions, and this costs about ten.
#pragma once

#include <cstdint>

namespace serrate {

__device__ inline uint64_t magnitude(int64_t value) {
  return value < 0 ? -uint64_t(value) : uint64_t(value);
}

template <class Unsigned>
struct Division {
  Unsigned quotient;
  Unsigned remainder;
};

// Barrett reduction. With reciprocal = floor((2^64 - 1) / value), the top half of
// dividend * reciprocal is the quotient or one less, for any dividend. A value of zero leaves the
// dividend as the remainder.
struct Divisor {        // [rust: private, Debug, Default]
  uint64_t value;       // [rust: u64]
  uint64_t reciprocal;  // [rust: u64]

  __host__ __device__ static Divisor of(uint64_t value) {
    return {value, value ? UINT64_MAX / value : 0};
  }

  __device__ Division<uint64_t> divide(uint64_t dividend) const {
    return corrected<uint64_t>(dividend, __umul64hi(dividend, reciprocal));
  }

  // The divisor must be below 2^32.
  __device__ Division<uint32_t> divide_narrow(uint32_t dividend) const {
    return corrected<uint32_t>(dividend, __umulhi(dividend, reciprocal >> 32));
  }

  // The divisor must be at most 2^31, so that 32 bits hold the remainder even before it is
  // corrected.
  __device__ uint32_t narrow_remainder(uint64_t dividend) const {
    return corrected<uint32_t>(dividend, __umul64hi(dividend, reciprocal)).remainder;
  }

 private:
  template <class Unsigned>
  __device__ Division<Unsigned> corrected(Unsigned dividend, Unsigned estimate) const {
    const auto divisor = static_cast<Unsigned>(value);
    const Unsigned remainder = dividend - estimate * divisor;
    if (remainder >= divisor) return {estimate + 1, remainder - divisor};
    return {estimate, remainder};
  }
};

}  // namespace serrate
