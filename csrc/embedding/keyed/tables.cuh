// A keyed table is an index, and an ordinary table whose first rows are in use.
#pragma once

#include "common/launch.cuh"
#include "embedding/keyed/index.cuh"
#include "embedding/tables/format.cuh"

namespace serrate::embedding {

// They live on the device, so that a replayed graph keeps them right.
struct Counters {          // [rust: Pod]
  int64_t num_rows;        // [rust: i64]
  int64_t num_candidates;  // [rust: i64]
  int64_t num_refused;     // [rust: i64] Each batch adds its distinct ids that found no room.
  int64_t index_size;      // [rust: i64] It changes whenever the table moves to more memory.
  int64_t seed;            // [rust: i64]
};

// What the host reads of the counters, without waiting. It counts the ids that it has sent. If it
// subtracts one of the first two words, it gets a bound that holds for all queued batches too.
struct Report {            // [rust: Pod]
  int64_t not_rows;        // [rust: i64] So many of the ids that were sent have taken no row.
  int64_t not_candidates;  // [rust: i64]
  int64_t num_sent;        // [rust: i64] The host has queued any beyond these.
  int64_t num_refused;     // [rust: i64]
  int64_t has_moved;       // [rust: i64] A graph from before the table moved has been replayed.
};

// A row that is due its first values, which depend on the table's seed and the id alone.
struct NewRow {
  uint8_t* data;
  uint64_t seed;
  float range;
  uint16_t dim;
  Format format;

  // The whole warp calls this, for one row.
  __device__ void initialise() const {
    with_float(format, [&](auto scalar) {
      for (uint32_t column = threadIdx.x % kWarpSize; column < dim; column += kWarpSize) {
        const int32_t odd = int64_t(mix(seed + (column + 1) * 0x9e3779b97f4a7c15)) >> 39 | 1;
        reinterpret_cast<decltype(scalar)*>(data)[column] = odd * 0x1p-24f * range;
      }
    });
  }
};

struct KeyedTable {  // [rust]
  KeyIndex index;
  Counters* counters;
  Report* report;
  uint8_t* weights;
  int64_t capacity;  // The weights have this many rows, which is fewer than 2^31.
  int64_t max_rows;  // It is at most the capacity.
  int64_t max_candidates;
  int64_t num_sent;    // [rust: i64]
  uint32_t min_count;  // Zero admits nothing.
  uint32_t dim;
  float init_range;
  Format format;

  // A stale graph has addresses that have been freed, apart from those of the counters and the
  // report.
  __device__ bool has_moved() const { return counters->index_size != index.size; }

  __device__ NewRow new_row(uint32_t row, int64_t id) const {
    return {weights + row * row_bytes_of(format, dim), mix(mix(id) + counters->seed), init_range,
            uint16_t(dim), format};
  }
};

}  // namespace serrate::embedding
