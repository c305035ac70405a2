// The ways in which a row's values can be stored.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/access.cuh"

namespace serrate::embedding {

enum class Format : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat64, kFloat8, kInt8 };

// Calls `function` with a value of the type of one of the first three formats.
#pragma nv_exec_check_disable
template <class Function>
__host__ __device__ auto with_float(Format format, Function&& function) {
  if (format == Format::kFloat32) return function(float{});
  if (format == Format::kFloat16) return function(__half{});
  return function(__nv_bfloat16{});
}

// The logarithm of an element's size in bytes.
__device__ inline int size_shift(Format format) {
  if (format >= Format::kFloat8) return 0;
  return format == Format::kFloat32 ? 2 : format == Format::kFloat64 ? 3 : 1;
}

// An INT8 row is one code for each column, and then this. Odd widths leave it unaligned.
struct ScaleAndBias {
  float scale;
  float bias;

  __device__ static ScaleAndBias read(const uint8_t* address) {
    if (!is_aligned(address)) return load_unaligned<ScaleAndBias>(address);
    return {load<float>(address), load<float>(address + sizeof(float))};
  }

  __device__ void write(uint8_t* address) const {
    if (is_aligned(address)) {
      store_streaming(address, scale), store_streaming(address + sizeof(float), bias);
    } else {
      const auto bytes = bit_cast<Vector<uint8_t, sizeof(ScaleAndBias)>>(*this);
#pragma unroll
      for (const uint8_t byte : bytes.at) store_streaming(address++, byte);
    }
  }

  __device__ float decode(uint8_t code) const {
    // 2^23 + code, less 2^23: the conversion instruction runs at an eighth of this rate.
    return fmaf(__uint_as_float(0x4b000000 | code) - 0x1p23f, scale, bias);
  }

 private:
  __device__ static bool is_aligned(const uint8_t* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(ScaleAndBias) == 0;
  }
};

}  // namespace serrate::embedding
