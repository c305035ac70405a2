// The ways in which a row's values can be stored.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/access.cuh"

namespace serrate::embedding {

// [rust: Default]
enum class Format : uint8_t { kF32, kF16, kBF16, kF64, kF8, kInt8 };

// Calls `function` with a float, a half or a bfloat16, whichever the format stores.
#pragma nv_exec_check_disable
template <class Function>
__host__ __device__ auto with_float(Format format, Function&& function) {
  if (format == Format::kF32) return function(float{});
  if (format == Format::kF16) return function(__half{});
  return function(__nv_bfloat16{});
}

// The base-2 logarithm of an element's size in bytes.
__device__ inline int size_shift(Format format) {
  if (format >= Format::kF8) return 0;
  return format == Format::kF32 ? 2 : format == Format::kF64 ? 3 : 1;
}

// An INT8 row is one code for each column, and then its scale and bias, which odd widths leave
// unaligned.
struct ScaleAndBias {  // [rust: Pod]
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
    // Subtracting 2^23 from 2^23 + code runs at eight times the conversion instruction's rate.
    return fmaf(__uint_as_float(0x4b000000 | code) - 0x1p23f, scale, bias);
  }

 private:
  __device__ static bool is_aligned(const uint8_t* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(ScaleAndBias) == 0;
  }
};

__device__ inline uint64_t row_bytes_of(Format format, uint32_t dim) {
  return (uint64_t{dim} << size_shift(format)) + (format == Format::kInt8) * sizeof(ScaleAndBias);
}

}  // namespace serrate::embedding
