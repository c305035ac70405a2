#pragma once

#include "common/access.cuh"

namespace serrate::jagged {

// A 2-D input with any strides, whose columns are the units that a kernel loads.
struct StridedMatrix {  // [rust: private, Default]
  const char* data;
  int64_t row_stride;  // Both strides are in bytes.
  int64_t column_stride;

  __device__ const char* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

}  // namespace serrate::jagged
