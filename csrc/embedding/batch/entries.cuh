// The entry of an id is a key and a source, which is all that the backward pass knows of it.
//
// The key is its row, numbered through all tables. An id without a row has the key after the last.
// The source says where its bag's gradient begins, and with which factor that reaches the row.
#pragma once

#include "common/access.cuh"
#include "common/indices.cuh"

namespace serrate::embedding {

struct alignas(8) GradientSource {  // [rust: Pod]
  uint32_t vector;  // A vector is 4 elements where all widths allow that, and else 1.
  float factor;
};

struct EntryList {  // [rust]
  Indices keys;
  const void* sources;  // Each is a GradientSource, or only its vector if all factors are 1.
  bool has_factors;

  __device__ GradientSource source(uint32_t position) const {
    const uint32_t* words = static_cast<const uint32_t*>(sources) + (position << has_factors);
    return {load<uint32_t>(words), has_factors ? load<float>(words + 1) : 1};
  }
};

}  // namespace serrate::embedding
