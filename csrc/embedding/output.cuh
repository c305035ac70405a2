// The pooled output, `[batch_size, total_dim]`, in which each feature has a range of columns.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/access.cuh"
#include "common/indices.cuh"

namespace serrate::embedding {

// FBGEMM's SparseType.
enum class Precision : int32_t { kFloat32 = 0, kFloat16 = 1, kBFloat16 = 5 };

// Calls `function` with a value of that precision's type.
#pragma nv_exec_check_disable
template <class Function>
__host__ __device__ auto with_scalar(Precision precision, Function&& function) {
  if (precision == Precision::kFloat32) return function(float{});
  if (precision == Precision::kFloat16) return function(__half{});
  return function(__nv_bfloat16{});
}

struct Columns {
  uint32_t first;
  uint32_t count;
  bool is_as_stated;
};

struct PooledOutput {
  // The most columns in one store, so that widths need only be multiples of 4 to get it.
  static constexpr int kStoreWidth = 4;

  void* data;
  Indices dim_offsets;
  uint32_t total_dim;
  Precision precision;

  // Whatever dim_offsets holds, these ranges stay inside a row and together cover it. A feature
  // vouches for its range if both ends of dim_offsets are right, and it and its neighbours rise.
  __device__ Columns columns_of(int64_t feature) const {
    const int64_t last = dim_offsets.size - 1;
    const auto stated = [&](int64_t index) { return dim_offsets[clamp(index, last)]; };
    const int64_t before = stated(feature - 1), stated_first = stated(feature);
    const int64_t stated_end = stated(feature + 1), after = stated(feature + 2);
    const bool has_right_ends = (stated(0) == 0) & (stated(last) == total_dim);
    const bool rises =
        0 <= before && before <= stated_first && stated_end <= after && after <= total_dim;

    const uint32_t first = feature == 0 ? 0 : clamp(stated_first, total_dim);
    const uint32_t end = feature + 1 == last ? total_dim : clamp(stated_end, total_dim);
    return {first, max(first, end) - first, has_right_ends && rises};
  }

  // Is divisible by every N with which these columns may be stored.
  __device__ uint32_t alignment(const Columns& columns) const {
    return (columns.first | total_dim) % kStoreWidth;
  }

  // The precision is a branch, not a template parameter, because it is taken once per bag.
  template <int N>
  __device__ void store(int64_t sample, uint32_t column, const float (&values)[N]) const {
    with_scalar(precision, [&](auto scalar) {
      using Scalar = decltype(scalar);
      constexpr int kWidth = N < kStoreWidth ? N : kStoreWidth;
      Scalar* target = static_cast<Scalar*>(data) + sample * total_dim + column;
#pragma unroll
      for (int first = 0; first < N; first += kWidth) {
        Vector<Scalar, kWidth> piece;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) piece.at[i] = static_cast<Scalar>(values[first + i]);
        store_streaming(target + first, piece);
      }
    });
  }
};

}  // namespace serrate::embedding
