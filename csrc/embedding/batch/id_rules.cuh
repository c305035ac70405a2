// Says how to read each feature's ids, in a batch that has raw ids for keyed tables.
#pragma once

#include "common/access.cuh"
#include "embedding/batch/rows.cuh"

namespace serrate::embedding {

struct IdRule {         // [rust: Pod]
  int64_t keyed_table;  // [rust: i64] It is negative if the ids are rows already.
  int64_t has_padding;  // [rust: i64]
  int64_t padding;      // [rust: i64]

  // Without a list of rules, no feature is keyed.
  __device__ static IdRule of(const IdRule* rules, int64_t feature, bool has_padding = true,
                              int64_t padding = kPadding) {
    return rules ? rules[feature] : IdRule{-1, has_padding, padding};
  }

  __device__ bool is_raw() const { return keyed_table >= 0; }
  __device__ bool is_padding(int64_t id) const { return has_padding && id == padding; }
};

}  // namespace serrate::embedding
