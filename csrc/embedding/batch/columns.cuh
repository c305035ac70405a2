// Finds the columns of a pooled output's row, `[total_dim]`, that belong to a feature.
#pragma once

#include "common/indices.cuh"

namespace serrate::embedding {

// What a lookup makes of the rows of a bag.
enum class PoolingMode : uint8_t {  // [rust]
  kSum,                             // It adds them up.
  kMean,                            // It takes their mean, which is zero for an empty bag.
  kNone,                            // Each is a row of the output, so all tables need one width.
};

struct ColumnRange {
  uint32_t first;
  uint32_t count;
  bool is_as_stated;
};

struct FeatureColumns {  // [rust: Default]
  Indices dim_offsets;
  uint32_t total_dim;
  uint32_t padding;  // `dim_offsets` counts this much for each feature besides its columns.

  // Whatever dim_offsets holds, these ranges stay inside a row and together cover it. A feature
  // vouches for its range if both ends of dim_offsets are right, and it and its neighbours rise.
  // Only a look at all features would tell whether two such ranges overlap.
  __device__ ColumnRange of(int64_t feature) const {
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

}  // namespace serrate::embedding
