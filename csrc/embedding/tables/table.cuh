// The descriptor of a table, which says where its rows and their optimizer state are.
//
// `src/embedding/tables/layout.rs` builds the descriptors, and the kernels trust them. All that
// they check is that a row lies inside its buffer, which a user may have replaced.
#pragma once

#include "common/access.cuh"
#include "common/search.cuh"
#include "embedding/tables/format.cuh"

namespace serrate::embedding {

// The first four are FBGEMM's `EmbeddingLocation`, and all but the first of those mean the host's
// buffer. The last means a tensor that holds nothing else.
// [rust: Default]
enum class Location : uint8_t { kDevice, kManaged, kCached, kHost, kOwn };

// A table has up to three parts: its weights, and two optimizer states.
enum Part { kWeights, kMomentum1, kMomentum2 };
constexpr int kNumParts = 3;  // [rust]

// How many values a part has for each row.
enum class Extent : uint8_t { kNone, kPerRow, kPerColumn };  // [rust]

// The rows of one part of one table, which lie back to back. An absent part is all zeros.
struct alignas(16) Region {  // [rust: Default, Debug, Pod]
  uint64_t start;  // It is the first row's byte in a shared buffer, or the number of its own.
  uint32_t row_bytes;
  uint16_t dim;
  Format format;      // [rust: u8]
  Location location;  // [rust: u8]
};

// A *key* numbers the rows of all tables in turn, so row `r` has the key `first_key + r`.
struct alignas(16) Table {  // [rust: Default, Debug, Pod]
  int64_t first_key;        // [rust: i64]
  uint64_t num_rows;
  Region parts[kNumParts];

  __device__ uint32_t dim() const { return parts[kWeights].dim; }
};

// The descriptors of all tables, by rising key.
struct TableList {  // [rust]
  const Table* tables;
  int64_t num_tables;
  int64_t no_key;  // This is the key after the last, which stands for no row.

  // Finds the table of a key below `no_key`.
  __device__ const Table& table_of(int64_t key) const {
    const struct {
      const Table* tables;
      __device__ int64_t operator[](int64_t table) const { return __ldg(&tables[table].first_key); }
    } first_keys = {tables};
    return tables[SegmentRange{0, num_tables - 1}.find(key, first_keys)];
  }
};

struct Buffer {  // [rust: Default]
  uint8_t* data;
  uint64_t num_bytes;
};

// The buffers that hold one part of all tables. Two are shared, and a table may have its own.
struct Buffers {  // [rust: Default]
  Buffer device;
  Buffer host;
  const Buffer* own;
  uint64_t num_own;

  // Returns what a buffer holds from a region's first row on.
  __device__ Buffer from(const Region& region) const {
    if (region.location == Location::kOwn) {
      return load_or_zeros<Buffer>(region.start < num_own, own + region.start);
    }
    const Buffer& shared = region.location == Location::kDevice ? device : host;
    const uint64_t start = min(region.start, shared.num_bytes);
    return {shared.data + start, shared.num_bytes - start};
  }

  // Returns null if the row would leave its buffer.
  __device__ uint8_t* locate(const Region& region, uint64_t row) const {
    const Buffer rows = from(region);
    const uint64_t start = row * region.row_bytes;
    return start + region.row_bytes <= rows.num_bytes ? rows.data + start : nullptr;
  }
};

// Copies of rows from any tables, as the row cache holds them. A narrower row uses the front of its
// slot. The format is one of the floats.
struct RowSlots {  // [rust: Default]
  uint8_t* data;   // This is null if there are no copies.
  uint64_t num_slots;
  uint64_t width;
  Format format;

  // Returns null unless there is such a slot, and the row fits it.
  __device__ uint8_t* locate(uint64_t slot, uint32_t dim) const {
    const bool is_inside = slot < num_slots && dim <= width;
    return is_inside ? data + (slot * width << size_shift(format)) : nullptr;
  }
};

}  // namespace serrate::embedding
