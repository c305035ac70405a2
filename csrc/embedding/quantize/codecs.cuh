// A Codec turns a row of floats into codes, and a *trailer* after them. A kernel knows only this:
//   widen           takes a value into a row's extremes. Without a bias, only the size counts.
//   fit(low, high)  makes the Scale of a row from those.
//   write, read     move that to and from the trailer, which may have any alignment.
//   encode, decode  convert one value with it.
// `src/embedding/quantize/codecs/arithmetic.rs` does the same on the CPU, bit for bit.
#pragma once

#include <cuda_fp16.h>

#include "common/access.cuh"
#include "embedding/tables/minifloat.cuh"

namespace serrate::embedding {

// [rust]
enum class CodecKind : uint8_t { kInt8, kInt4, kInt2, kHfp8, kScaledFp8, kMx4 };

struct CodecSettings {  // [rust]
  CodecKind kind;
  Minifloat fp8;
  float largest;   // Values of FP8 are clamped to this.
  uint32_t carry;  // MX4 adds this to the bits of a row's largest value, to round its exponent.
};

constexpr int kMaxTrailerBytes = 8;

// Stores the low bytes of `bits` in as few pieces as the address allows.
template <int Bytes>
__device__ void store_bytes(uint8_t* address, uint32_t bits) {
  with_width<Bytes>(reinterpret_cast<uintptr_t>(address), [&](auto size) {
#pragma unroll
    for (int i = 0; i < Bytes; i += size)
      *reinterpret_cast<Word<size>*>(address + i) = bits >> 8 * i;
  });
}

template <int Bytes>
__device__ uint32_t load_bytes(const uint8_t* address) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(address) % Bytes == 0;
  return is_aligned ? load<Word<Bytes>>(address) : load_unaligned<Word<Bytes>>(address);
}

// Integers, with a float16 scale and bias.
template <int Bits>
struct IntegerCodec : CodecSettings {
  static constexpr int kBits = Bits;
  static constexpr bool kHasBias = true, kHasAlignedRows = true;
  static constexpr float kLargest = (1 << Bits) - 1;

  struct Scale {
    float step;
    float bias;
    float inverse;
  };

  __device__ static void widen(float& low, float& high, float value) {
    low = fminf(low, value), high = fmaxf(high, value);
  }

  __device__ static Scale fit(float low, float high) {
    if (low > high) low = high = 0;
    // Adding zero makes one of the two zeros, whichever the minimum has met first.
    const float bias = __half(low + 0.0f), rounded = __half((high - bias) / kLargest);
    const float step = rounded == 0 ? 1 : rounded;
    return {step, bias, 1 / step};
  }

  __device__ static void write(Scale scale, uint8_t* trailer) {
    store_bytes<4>(trailer, bit_cast<uint32_t>(__floats2half2_rn(scale.step, scale.bias)));
  }

  __device__ static uint32_t load_trailer(const uint8_t* trailer) { return load_bytes<4>(trailer); }

  __device__ static Scale read(uint32_t trailer) {
    const auto [step, bias] = __half22float2(bit_cast<__half2>(trailer));
    return {step, bias};
  }

  __device__ static uint32_t encode(float value, Scale scale) {
    // The conversion makes zero of NaN, and of what is negative.
    return min(__float2uint_rn((value - scale.bias) * scale.inverse), uint32_t(kLargest));
  }

  __device__ static float decode(uint32_t code, Scale scale) {
    return fmaf(__uint_as_float(0x4b000000 | code) - 0x1p23f, scale.step, scale.bias);
  }
};

struct UnbiasedCodec : CodecSettings {
  static constexpr bool kHasBias = false, kHasAlignedRows = true;

  __device__ static void widen(float&, float& high, float value) {
    high = fmaxf(high, fabsf(value));
  }
};

// It has no trailer, so the whole tensor is one row.
struct Hfp8Codec : UnbiasedCodec {
  static constexpr int kBits = 8;
  using Scale = bool;

  __device__ static uint32_t load_trailer(const uint8_t*) { return 0; }
  __device__ static Scale read(uint32_t) { return {}; }
  __device__ uint32_t encode(float value, Scale) const { return fp8.encode(value, largest); }
  __device__ float decode(uint32_t code, Scale) const { return fp8.decode(code); }
};

// The trailer is the float32 factor that brings the row to `largest`, and four zeros.
struct ScaledFp8Codec : UnbiasedCodec {
  static constexpr int kBits = 8;
  using Scale = float;

  __device__ Scale fit(float, float high) const { return largest / (1e-20f + fmaxf(high, 0)); }

  __device__ static void write(Scale scale, uint8_t* trailer) {
    store_bytes<4>(trailer, __float_as_uint(scale)), store_bytes<4>(trailer + 4, 0);
  }

  __device__ static uint32_t load_trailer(const uint8_t* trailer) { return load_bytes<4>(trailer); }
  __device__ static Scale read(uint32_t trailer) { return __uint_as_float(trailer); }

  __device__ uint32_t encode(float value, Scale scale) const {
    // A product would lose the sign of a NaN on one device, and not on the other.
    return fp8.encode(copysignf(value * scale, value), largest);
  }

  __device__ float decode(uint32_t code, Scale scale) const { return fp8.decode(code) / scale; }
};

// A code is a float with two bits of exponent and one of fraction. The trailer is a byte: the
// exponent of a float32, by which all are multiplied.
struct Mx4Codec : UnbiasedCodec {
  static constexpr int kBits = 4;
  static constexpr bool kHasAlignedRows = false;
  using Scale = uint32_t;

  __device__ Scale fit(float, float high) const {
    const int exponent = (__float_as_uint(fmaxf(high, 0)) + carry) >> 23;
    return min(max(exponent - 2, 0), 252);
  }

  __device__ static void write(Scale scale, uint8_t* trailer) { *trailer = scale; }
  __device__ static uint32_t load_trailer(const uint8_t* trailer) { return __ldg(trailer); }
  __device__ static Scale read(uint32_t trailer) { return trailer; }

  // Ties go away from zero.
  __device__ static uint32_t encode(float value, Scale scale) {
    const float size = fminf(fabsf(value) * power_of_two(127 - scale), 6);
    const uint32_t normal = ((__float_as_uint(size) + (1 << 21)) >> 22) - 252;
    return __float_as_uint(value) >> 31 << 3 | (size < 0.75f ? size >= 0.25f : max(normal, 2u));
  }

  __device__ static float decode(uint32_t code, Scale scale) {
    return Minifloat{1, 1}.decode<4>(code) * __uint_as_float(max(scale << 23, 1u << 22));
  }
};

template <class Function>
auto with_codec(const CodecSettings& settings, Function&& function) {
  switch (settings.kind) {
    case CodecKind::kInt8:
      return function(IntegerCodec<8>{settings});
    case CodecKind::kInt4:
      return function(IntegerCodec<4>{settings});
    case CodecKind::kInt2:
      return function(IntegerCodec<2>{settings});
    case CodecKind::kHfp8:
      return function(Hfp8Codec{{settings}});
    case CodecKind::kScaledFp8:
      return function(ScaledFp8Codec{{settings}});
    default:
      return function(Mx4Codec{{settings}});
  }
}

}  // namespace serrate::embedding
