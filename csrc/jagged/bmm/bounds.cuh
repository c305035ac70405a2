// Offsets that a product can trust, and the *slots* into which it cuts the segments.
//
// The *bounds* are 0, the offsets made to ascend, and the number of rows. So the first and the last
// of their segments hold the rows outside the offsets. A segment has a slot for each *chunk* of its
// rows, and at most one that is spare. Its first slot is `bound / chunk + segment`, which takes no
// scan of the lengths.
#pragma once

#include "common/search.cuh"

namespace serrate::jagged {

struct Bounds {  // [rust]
  Indices rows;
  Indices first_slots;
  int64_t max_length;
  uint32_t log2_chunk_rows;

  // The rows of a segment that take part.
  __device__ int64_t length_of(int64_t segment) const {
    const bool is_outside = segment == 0 || segment == rows.size - 2;
    return is_outside ? 0 : min(rows[segment + 1] - rows[segment], max_length);
  }
};

}  // namespace serrate::jagged
