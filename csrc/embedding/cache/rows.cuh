// Finds an entry's row for the backward pass: in the cache if that holds it, and else in its table.
#pragma once

#include "embedding/cache/tags.cuh"
#include "embedding/tables/table.cuh"

namespace serrate::embedding {

// What the cache holds of a row overrides the table's, and an update changes it there.
struct CachedEntries {       // [rust]
  const int32_t* locations;  // Each entry has one. Without a cache, this is null.
  RowSlots parts[kNumParts];

  __device__ int32_t location_at(uint32_t position) const {
    return locations ? __ldg(locations + position) : kCacheMiss;
  }

  // Returns null if the row would leave its buffer.
  __device__ uint8_t* locate(int part, int32_t location, const Buffers& buffers,
                             const Region& region, uint64_t row) const {
    const bool is_cached = location != kCacheMiss && parts[part].data;
    return is_cached ? parts[part].locate(location, region.dim) : buffers.locate(region, row);
  }

  __device__ Format weights_format(int32_t location, const Table& table) const {
    return location == kCacheMiss ? table.parts[kWeights].format : parts[kWeights].format;
  }

  bool differ_from(Format format) const { return locations && parts[kWeights].format != format; }
};

struct StoredRow {
  const uint8_t* data;
  uint16_t dim;  // It is zero for an entry without a row.
  Format format;
};

// The tables, buffers and cache from which the entries' weights are read.
struct EntryWeights {  // [rust]
  TableList tables;
  Buffers buffers;
  CachedEntries cache;

  __device__ StoredRow of(int64_t key, uint32_t position) const {
    if (key == tables.no_key) return {};
    const Table& table = tables.table_of(key);
    const int32_t location = cache.location_at(position);
    const uint8_t* data =
        cache.locate(kWeights, location, buffers, table.parts[kWeights], key - table.first_key);
    return {data, uint16_t(data ? table.dim() : 0), cache.weights_format(location, table)};
  }
};

}  // namespace serrate::embedding
