// A contiguous matrix of floats that a kernel writes.
#pragma once

#include "common/access.cuh"
#include "embedding/tables/format.cuh"

namespace serrate::embedding {

struct OutputMatrix {  // [rust]
  // A store takes at most this many columns, so any multiple of 4 gets the widest one.
  static constexpr int kStoreWidth = 4;

  void* data;
  uint32_t width;
  Format format;  // It is float64 for sums in float64, and else one of the three narrower floats.

  // The format is a branch, not a template parameter, because it is taken once per bag.
  template <int N>
  __device__ void store(int64_t element, const Vector<float, N>& values) const {
    with_float(format, [&](auto scalar) {
      using Scalar = decltype(scalar);
      constexpr int kWidth = N < kStoreWidth ? N : kStoreWidth;
      Scalar* target = static_cast<Scalar*>(data) + element;
#pragma unroll
      for (int first = 0; first < N; first += kWidth) {
        Vector<Scalar, kWidth> vector;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) vector.at[i] = static_cast<Scalar>(values.at[first + i]);
        store_streaming(target + first, vector);
      }
    });
  }

  template <int N>
  __device__ void store(int64_t element, const Vector<double, N>& values) const {
    store_streaming(static_cast<double*>(data) + element, values);
  }
};

}  // namespace serrate::embedding
