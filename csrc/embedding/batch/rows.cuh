// Ids become rows here. A lookup and its backward pass both ask a RowMap which row an id names.
#pragma once

#include <cstdint>

namespace serrate::embedding {

constexpr int64_t kPadding = -1;  // [rust: i64] This id names no row, and is no fault.
constexpr int64_t kNoRow = -1;    // [rust: i64]

// What an id outside its table stands for.
enum class BadIds : uint8_t {  // [rust: Default]
  kPadding,
  kRowZero,  // FBGEMM does this, and so do the modes that report no fault.
};

// Maps the ids of one table to its rows.
struct RowMap {  // [rust]
  uint64_t num_rows;
  int64_t row_of_bad_ids;  // [rust: i64]

  __device__ static RowMap of(uint64_t num_rows, BadIds bad_ids) {
    return {num_rows, bad_ids == BadIds::kRowZero && num_rows > 0 ? 0 : kNoRow};
  }

  __device__ bool holds(uint64_t id) const { return id < num_rows; }
  __device__ bool is_fault(int64_t id) const { return id != kPadding && !holds(id); }

  __device__ int64_t row_of(int64_t id) const {
    return holds(id) ? id : id == kPadding ? kNoRow : row_of_bad_ids;
  }
};

}  // namespace serrate::embedding
