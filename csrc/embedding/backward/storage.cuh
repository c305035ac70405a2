// Where the row of a key is, and its optimizer state.
#pragma once

#include "common/search.cuh"
#include "embedding/tables.cuh"

namespace serrate::embedding {

// Of a table's weights, or of one of its states.
struct alignas(16) Place {
  int64_t placement;
  uint64_t start;  // in elements
};

enum Part { kWeights, kMomentum1, kMomentum2, kNumParts };

struct alignas(16) TableLayout {
  int64_t first_row;
  int64_t dim;
  Place places[kNumParts];
};

struct Layout {
  const TableLayout* tables;
  int64_t num_tables;
  int64_t num_rows;

  // For a key below `num_rows`.
  __device__ const TableLayout& table_of(int64_t key) const {
    const struct {
      const TableLayout* tables;
      __device__ int64_t operator[](int64_t table) const { return __ldg(&tables[table].first_row); }
    } first_rows = {tables};
    return tables[SegmentRange{0, num_tables - 1}.find(key, first_rows)];
  }
};

enum class Extent : uint8_t { kNone, kPerRow, kPerColumn };

// One part of all tables.
struct Storage {
  Buffer device;
  Buffer host;
  Format format;
  Extent extent;

  __device__ uint32_t row_size(uint32_t dim) const {
    if (extent == Extent::kPerRow) return 1;
    return dim + (format == Format::kInt8 ? sizeof(ScaleAndBias) : 0);
  }

  // Null if the row would leave its buffer.
  __device__ uint8_t* locate(Place place, uint64_t row, uint32_t dim) const {
    const Buffer& buffer = place.placement == kDevice ? device : host;
    const uint64_t start = place.start + row * row_size(dim);
    if (start + row_size(dim) > buffer.size) return nullptr;
    return const_cast<uint8_t*>(buffer.data) + (start << size_shift(format));
  }
};

// The row cache. What it holds of a row overrides the table's, and is changed in its place.
struct CachedRows {
  const int32_t* locations;  // per entry, from `locations.cu`; null without a cache
  Storage parts[kNumParts];  // with no extent where a part is not cached
  uint64_t width;

  __device__ int32_t location_at(uint32_t position) const {
    return locations ? __ldg(locations + position) : kCacheMiss;
  }

  __device__ bool holds(int part, int32_t location) const {
    return location != kCacheMiss && parts[part].extent != Extent::kNone;
  }

  __device__ uint8_t* locate(int part, int32_t location, uint32_t dim) const {
    return parts[part].locate({kDevice, location * width}, 0, dim);
  }

  bool differ_from(const Storage& weights) const {
    return locations && parts[kWeights].format != weights.format;
  }
};

struct Weights {
  const uint8_t* data;
  uint16_t dim;  // zero for an entry without a row
  Format format;
};

// The weights of the entry at `position`: from the cache if that holds them, else from their table.
__device__ inline Weights weights_of(int64_t key, uint32_t position, const Layout& layout,
                                       const Storage& weights, const CachedRows& cache) {
  if (key == layout.num_rows) return {};
  const TableLayout& table = layout.table_of(key);
  const int32_t location = cache.location_at(position);
  const bool is_cached = location != kCacheMiss;
  const uint8_t* data =
      is_cached ? cache.locate(kWeights, location, table.dim)
                : weights.locate(table.places[kWeights], key - table.first_row, table.dim);
  return {data, uint16_t(data ? table.dim : 0),
          (is_cached ? cache.parts[kWeights] : weights).format};
}

static_assert(sizeof(TableLayout) == 64 && sizeof(Layout) == 24 && sizeof(Storage) == 40);
static_assert(sizeof(CachedRows) == 136);

}  // namespace serrate::embedding
