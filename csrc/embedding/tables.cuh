// Where the rows of a lookup are. A kernel knows a feature's table only as a Table type:
//   fetch(position)  starts to read the Entry there: the id, and whatever goes with it.
//   holds(id)        tells whether the id is in range.
//   locate(entry)    finds its Row. For an id out of range that is zeros, or as `faults.cuh` says.
//   alignment()      is divisible by every N with which the rows may be loaded.
// Fetching is a step of its own so that a thread can have several entries in flight.
#pragma once

#include "common/indices.cuh"
#include "embedding/cache/tags.cuh"
#include "embedding/faults.cuh"
#include "embedding/rows.cuh"

namespace serrate::embedding {

// FBGEMM's EmbeddingLocation. Every placement but the first means the host's buffer.
enum Placement { kDevice = 0, kCached = 2 };

struct Buffer {
  const uint8_t* data;
  uint64_t size;  // in elements
};

struct Cache {
  const uint8_t* data;  // or null
  Indices locations;    // per id
  uint64_t num_rows;
  uint64_t width;
  Format format;
};

struct Tables {
  Buffer device;
  Buffer host;
  Indices placements;       // per feature, or none if all tables are on the device
  Indices weights_offsets;  // per feature, in elements
  Indices rows_per_table;   // per feature; only the modules know them
  Indices ids;
  const void* sample_weights;  // per id, as Row::Sum, or null
  Cache cache;
  Format format;
  BadIds bad_ids;

  __device__ bool repairs_faults() const { return rows_per_table.size > 0; }
};

static_assert(sizeof(Tables) == 240);

// Without weights, and without a cache.
template <class StoredRow>
struct PlainTable {
  using Row = StoredRow;
  static constexpr bool kIsWeighted = false;

  struct Entry {
    int64_t id;
  };

  const uint8_t* data;
  const uint8_t* row_for_bad_ids;  // or null
  uint64_t num_rows;               // up to the end of the buffer, unless we are told where it ends
  uint64_t row_bytes;
  uint32_t dim;

  __device__ static PlainTable of(const Tables& tables, int64_t feature, uint32_t dim) {
    const bool is_on_device = tables.placements.size == 0 || tables.placements[feature] == kDevice;
    const Buffer buffer = is_on_device ? tables.device : tables.host;
    const uint64_t start = min(static_cast<uint64_t>(tables.weights_offsets[feature]), buffer.size);
    const uint32_t stride = dim + (tables.format == Format::kInt8 ? sizeof(ScaleAndBias) : 0);
    const int shift = size_shift(tables.format);
    const uint8_t* data = buffer.data + (start << shift);
    uint64_t num_rows = (buffer.size - start) / max(stride, 1u);
    if (tables.repairs_faults()) num_rows = min(num_rows, uint64_t(tables.rows_per_table[feature]));
    const uint8_t* row_for_bad_ids = tables.bad_ids == BadIds::kRowZero && num_rows > 0 ? data : nullptr;
    return {data, row_for_bad_ids, num_rows, uint64_t{stride} << shift, dim};
  }

  __device__ static Entry fetch(const Tables& tables, int64_t position) {
    return {tables.ids[position]};
  }

  __device__ bool holds(uint64_t id) const { return id < num_rows; }

  __device__ const uint8_t* address_of(int64_t id) const {
    return holds(id) ? data + id * row_bytes : id == kPadding ? nullptr : row_for_bad_ids;
  }

  __device__ Row locate(const Tables& tables, Entry entry) const {
    return Row::at(address_of(entry.id), tables.format, dim);
  }

  __device__ uint32_t alignment(const Tables& tables) const {
    return reinterpret_cast<uintptr_t>(data) >> size_shift(tables.format) | dim;
  }
};

// With weights, a cache, both or neither.
template <class StoredRow>
struct GeneralTable {
  using Sum = typename StoredRow::Sum;
  static constexpr bool kIsWeighted = true;

  struct Row : StoredRow {
    Sum weight;
  };

  struct Entry {
    int64_t id;
    int64_t location = kCacheMiss;
    Sum weight = 1;
  };

  PlainTable<StoredRow> backing;
  bool is_cached;

  __device__ static GeneralTable of(const Tables& tables, int64_t feature, uint32_t dim) {
    return {PlainTable<StoredRow>::of(tables, feature, dim),
            tables.cache.data && tables.placements[feature] == kCached};
  }

  __device__ Entry fetch(const Tables& tables, int64_t position) const {
    Entry entry = {tables.ids[position]};
    if (is_cached) entry.location = tables.cache.locations[position];
    if (const auto* weights = static_cast<const Sum*>(tables.sample_weights)) {
      entry.weight = __ldg(weights + position);
    }
    return entry;
  }

  __device__ bool holds(uint64_t id) const { return backing.holds(id); }

  __device__ Row locate(const Tables& tables, const Entry& entry) const {
    const uint8_t* data = backing.address_of(entry.id);
    Format format = tables.format;
    if (entry.location != kCacheMiss) {
      const Cache& cache = tables.cache;
      const uint64_t row = entry.location;
      const bool is_inside = row < cache.num_rows && backing.dim <= cache.width;
      format = cache.format;
      data = is_inside ? cache.data + (row * cache.width << size_shift(format)) : nullptr;
    }
    // A row that is not there adds nothing, even if its weight is NaN.
    return {StoredRow::at(data, format, backing.dim), data ? entry.weight : 0};
  }

  __device__ uint32_t alignment(const Tables& tables) const {
    const Cache& cache = tables.cache;
    const uint32_t of_cache =
        reinterpret_cast<uintptr_t>(cache.data) >> size_shift(cache.format) | cache.width;
    return backing.alignment(tables) | (is_cached ? of_cache : 0);
  }
};

// Calls `function` with a value of the Row type that reads these tables.
template <class Function>
auto with_row(const Tables& tables, Function&& function) {
  const bool has_other_cache = tables.cache.data && tables.cache.format != tables.format;
  if (has_other_cache || tables.format == Format::kFloat8) return function(AnyRow{});
  if (tables.format == Format::kInt8) return function(Int8Row{});
  if (tables.format == Format::kFloat64) return function(FloatRow<double>{});
  return with_float(tables.format,
                    [&](auto scalar) { return function(FloatRow<decltype(scalar)>{}); });
}

}  // namespace serrate::embedding
