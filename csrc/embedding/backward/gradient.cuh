// The gradient of a lookup's output.
#pragma once

#include "embedding/backward/step.cuh"
#include "embedding/tables/format.cuh"
#include "embedding/tables/team.cuh"

namespace serrate::embedding {

struct OutputGradient {  // [rust]
  const void* data;
  const Step* step;  // Without a step, nothing is clipped.
  Format format;

  __device__ float limit() const { return step ? __ldg(&step->max_gradient) : INFINITY; }

  // Reads a member's columns of the row that begins at this vector. 32 bits number all vectors.
  template <int N, class Packed>
  __device__ void read(Slice<N> slice, uint32_t first_vector, Packed& row) const {
    const auto* vectors = static_cast<const std::decay_t<decltype(row.vectors[0])>*>(data);
#pragma unroll
    for (int p = 0; p < slice.kVectors; ++p) {
      if (slice.has(p)) {
        row.vectors[p] = __ldg(vectors + uint32_t(first_vector + slice.index_of(p)));
      }
    }
  }

  // NaN stays NaN.
  __device__ static float clip(float value, float limit) {
    return fabsf(value) > limit ? copysignf(limit, value) : value;
  }
};

}  // namespace serrate::embedding
