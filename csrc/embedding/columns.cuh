// Which columns of a pooled row, `[total_dim]`, belong to a feature.
#pragma once

#include "common/indices.cuh"

namespace serrate::embedding {

struct Columns {
  uint32_t first;
  uint32_t count;
  bool is_as_stated;
};

struct FeatureColumns {
  Indices dim_offsets;
  uint32_t total_dim;
  uint32_t padding;  // what dim_offsets counts for each feature besides its columns

  // Whatever dim_offsets holds, these ranges stay inside a row and together cover it. A feature
  // vouches for its range if both ends of dim_offsets are right, and it and its neighbours rise.
  // Only a look at all features would tell whether two such ranges overlap.
  __device__ Columns of(int64_t feature) const {
    const int64_t last = dim_offsets.size - 1;
    const auto stated = [&](int64_t index) -> int64_t {
      index = clamp(index, last);
      return dim_offsets[index] - static_cast<uint64_t>(index * padding);
    };
    const int64_t before = stated(feature - 1), stated_first = stated(feature);
    const int64_t stated_end = stated(feature + 1), after = stated(feature + 2);
    const bool has_right_ends = (stated(0) == 0) & (stated(last) == total_dim);
    const bool rises =
        0 <= before && before <= stated_first && stated_end <= after && after <= total_dim;

    const uint32_t first = feature == 0 ? 0 : clamp(stated_first, total_dim);
    const uint32_t end = feature + 1 == last ? total_dim : clamp(stated_end, total_dim);
    return {first, max(first, end) - first, has_right_ends && rises};
  }
};

static_assert(sizeof(FeatureColumns) == 40);

}  // namespace serrate::embedding
