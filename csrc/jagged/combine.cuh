// A gather with adds or multiplies fused in, each of them rounded:
//
//   output = (first gather op operand) op second gather
//
// The operand has the output's shape. It or the second gather may be missing. Padding takes part
// like any other value. Memory limits the speed, as for a copy.
#pragma once

#include "common/number.cuh"
#include "jagged/gather.cuh"

namespace serrate::jagged {

// A tensor of the output's shape, whose strides collapse to three dims. It may be broadcast.
struct CombineOperand {  // [rust: Default]
  const char* data;
  InOrder rows;
  Divisor units_per_row;
  int64_t unit_stride;  // The stride in bytes.
  bool is_packed;       // Whether it is contiguous, and aligned to a packet.

  template <class Unit>
  __device__ Unit load(int64_t unit) const {
    const auto [row, column] = units_per_row.divide(unit);
    return serrate::load<Unit>(data + rows.offset_of(row) + column * unit_stride);
  }
};

struct CombineArgs {  // [rust]
  // Both have the same output, shape and unit. A missing or empty gather has no source.
  GatherArgs gathers[2];
  CombineOperand operand;
  uint8_t num_tables;   // Two sources with the same strides need only one table of origins.
  uint8_t mixed_width;  // For mixed dtypes, the elements in a unit: 1, or 4 in float32.
  bool multiply;
  Number precision;  // The dtype that the inputs are converted to, and each result is rounded to.
  Number source_dtype;
  Number operand_dtype;
  Number output_dtype;
};

template <class T>
__device__ T apply(bool multiply, T left, T right) {
  return static_cast<T>(multiply ? widen(left) * widen(right) : widen(left) + widen(right));
}

}  // namespace serrate::jagged
