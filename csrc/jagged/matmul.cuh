// The three tensors of the vector-matrix product, for B segments and H heads of width D:
//
//   sums[b*H + h, d] = the sum over l of weights[b*H + h, l] * values[offsets[b] + l, h*D + d]
//
// where l runs over the segment's first `max_length` rows. The forward pass computes `sums`, and
// each gradient one of the other two. A unit is as many elements of one head as the alignment
// allows. Sums are float32 for 16-bit floats, and are added in an order that the shapes and offsets
// fix, so the bits repeat.
#pragma once

#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "common/number.cuh"
#include "jagged/matrix.cuh"

namespace serrate::jagged {

constexpr int kMatmulThreads = 128;  // [rust]
// The rows that a thread loads before it uses the first.
constexpr int kRowsInFlight = 4;  // [rust]

struct RowRange {
  int64_t first;
  int64_t count;
};

struct MatmulArgs {  // [rust]
  // Of these three, the one that is being computed has no data, and is written to `output`.
  StridedMatrix weights;  // Its columns are elements, not units.
  StridedMatrix values;
  StridedMatrix sums;
  void* output;

  Indices offsets;
  int64_t num_rows;  // The rows of `values`.
  Divisor max_length;
  Divisor num_heads;
  Divisor units_per_head;
  uint32_t units_per_row;
  VectorType vector_type;

  __host__ __device__ int64_t num_segments() const { return offsets.size - 1; }

  // The rows of `values` that take part, whatever the offsets hold.
  __device__ RowRange rows_of(int64_t segment) const {
    const int64_t start = clamp(offsets[segment], num_rows);
    return {start, clamp(clamp(offsets[segment + 1], num_rows) - start, max_length.value)};
  }
};

}  // namespace serrate::jagged
