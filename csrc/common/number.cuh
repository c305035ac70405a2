// The dtypes that arithmetic takes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/access.cuh"

namespace serrate {

// [rust]
enum class Number : uint8_t { kFloat64, kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

// A built-in type that holds every value of T.
template <class T>
using BuiltIn = std::conditional_t<sizeof(T) == 2, float, T>;

// The type that sums and products of T are computed in. Unsigned integers wrap, as PyTorch's signed
// ones do.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>,
                                std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, BuiltIn<T>>;

template <class T>
__device__ Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

// A double is rounded once. Integers reach 16-bit floats through float32, as in `Tensor.to`.
template <class To, class From>
__device__ To convert(From value) {
  if constexpr (std::is_same_v<From, double>)
    return static_cast<To>(value);
  else
    return static_cast<To>(static_cast<BuiltIn<To>>(static_cast<BuiltIn<From>>(value)));
}

// N running sums of T.
template <class T, int N>
struct Sums {
  Vector<Wide<T>, N> sums = {};

  __device__ void add(const Vector<T, N>& terms, Wide<T> factor = 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums.at[i] += factor * widen(terms.at[i]);
  }

  __device__ void add(Sums others) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums.at[i] += others.sums.at[i];
  }

  __device__ Vector<T, N> rounded() const {
    Vector<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.at[i] = static_cast<T>(sums.at[i]);
    return result;
  }
};

// Calls `function` with a value of the type that `dtype` names.
#pragma nv_exec_check_disable
template <class Function>
__host__ __device__ auto with_number(Number dtype, Function&& function) {
  switch (dtype) {
    case Number::kFloat64:
      return function(double{});
    case Number::kFloat32:
      return function(float{});
    case Number::kFloat16:
      return function(__half{});
    case Number::kBFloat16:
      return function(__nv_bfloat16{});
    case Number::kInt32:
      return function(int32_t{});
    default:
      return function(int64_t{});
  }
}

// The dtype and the number of the elements that a thread loads at a time.
struct VectorType {  // [rust: private]
  Number dtype;
  uint8_t width;  // A power of two, for at most 16 bytes.
};

// Calls `function` with a value of the dtype, and the width as a compile-time constant.
template <class Function>
auto with_vector(VectorType type, Function&& function) {
  return with_number(type.dtype, [&](auto element) {
    return with_width<kMaxAccessBytes / sizeof(element)>(
        type.width, [&](auto width) { return function(element, width); });
  });
}

}  // namespace serrate
