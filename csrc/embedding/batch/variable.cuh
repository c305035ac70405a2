// A batch whose size varies. A segment is the bags that one rank has for one feature.
//
// Among the bags, segments go by feature and then by rank. In the 1-D output each is a matrix of
// its own, which starts wherever `output_starts` says.
#pragma once

#include "common/divisor.cuh"
#include "common/search.cuh"

namespace serrate::embedding {

struct VariableBatch {  // [rust: Default]
  // Each segment's first bag, and then the number of bags. A batch of one size has none.
  Indices first_bags;
  Indices output_starts;  // These go by rank and then by feature, and may be a user's.
  Divisor num_ranks;
  uint64_t num_features;
  uint64_t output_size;

  __device__ bool exists() const { return first_bags.size > 0; }

  __device__ SegmentRange all() const { return {0, first_bags.size - 2}; }

  __device__ uint32_t feature_of(uint32_t segment) const {
    return num_ranks.divide_narrow(segment).quotient;
  }

  // Returns a negative number unless the whole segment is inside the output.
  __device__ int64_t output_start(uint32_t segment, uint32_t dim) const {
    const auto [feature, rank] = num_ranks.divide_narrow(segment);
    const uint64_t start = output_starts[rank * num_features + feature];
    const uint64_t size = (first_bags[segment + 1] - first_bags[segment]) * dim;
    return start <= output_size && size <= output_size - start ? int64_t(start) : -1;
  }
};

}  // namespace serrate::embedding
