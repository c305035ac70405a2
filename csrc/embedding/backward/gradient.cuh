// The gradient of a lookup's output.
#pragma once

#include "embedding/backward/step.cuh"
#include "embedding/tables/format.cuh"

namespace serrate::embedding {

struct OutputGradient {  // [rust]
  const void* data;
  const Step* step;  // Without a step, nothing is clipped.
  Format format;

  __device__ float limit() const { return step ? __ldg(&step->max_gradient) : INFINITY; }

  // NaN stays NaN.
  __device__ static float clip(float value, float limit) {
    return fabsf(value) > limit ? copysignf(limit, value) : value;
  }
};

}  // namespace serrate::embedding
