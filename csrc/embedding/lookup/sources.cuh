// A Source finds the rows of one feature's ids. A kernel knows only this much of it:
//   fetch(position)  starts to read the Entry there: the id, and whatever goes with it.
//   map()            tells which ids are in range.
//   locate(entry)    finds its Row, which is zeros for an id that the map gives none.
//   alignment()      is divisible by every N with which the rows may be loaded.
//   readable(row)    gives that a type which loads and decodes, as those of `readers.cuh` do.
//   with_reader(f)   calls f with the fastest such conversion, and the rows that fit in flight.
// Fetching is a step of its own so that a thread can have several entries in flight.
#pragma once

#include "embedding/batch/faults.cuh"
#include "embedding/batch/pruning.cuh"
#include "embedding/cache/tags.cuh"
#include "embedding/tables/served.cuh"

namespace serrate::embedding {

// What the sources of all features read.
struct Sources {  // [rust]
  FeatureTables tables;
  Indices ids;
  const void* sample_weights;  // Unless this is null, each id has a weight of the type Row::Sum.
  RowSlots cache;
  Indices cache_locations;  // With a cache, each id has one.
  BadIds bad_ids;
  bool repairs_faults;  // Only the modules repair offsets. FBGEMM's ops clamp them.

  // Only served tables have the rest.
  ServedLayout served;
  Pruning pruning;
  Indices num_ids;  // Each feature has this many valid ids. Without these, that is its rows.

  bool has_mixed_formats() const { return cache.data && cache.format != tables.format; }
};

// What the sources have in common whose Row type says all about its format.
struct OfOneFormat {
  static constexpr bool kIsServed = false;

  template <int N, int RowsInFlight, class Function>
  __device__ static auto with_reader(const Sources&, Function&& function) {
    return function([](const auto& row) { return row; }, Constant<RowsInFlight>{});
  }

  template <class Row>
  __device__ static Row readable(const Sources&, const Row& row) {
    return row;
  }
};

// Serves a lookup that has neither weights nor a cache.
template <class StoredRow>
struct PlainSource : OfOneFormat {
  using Row = StoredRow;
  static constexpr bool kIsWeighted = false;

  struct Entry {
    int64_t id;
  };

  const uint8_t* data;
  // This may be null. Deriving it for each id from a RowMap makes the kernels up to 15% longer.
  const uint8_t* row_for_bad_ids;
  uint64_t num_rows;
  uint64_t row_bytes;
  uint32_t dim;
  Format format;
  bool is_cached;

  __device__ static PlainSource of(const Sources& sources, int64_t feature, uint32_t dim) {
    const auto [data, num_rows, row_bytes, format, is_cached] =
        sources.tables.weights_of(feature, dim);
    const bool uses_row_zero = RowMap::of(num_rows, sources.bad_ids).row_of_bad_ids != kNoRow;
    const uint8_t* row_for_bad_ids = uses_row_zero ? data : nullptr;
    return {{},        data, row_for_bad_ids, num_rows,
            row_bytes, dim,  format,          is_cached && sources.cache.data};
  }

  __device__ static Entry fetch(const Sources& sources, int64_t position) {
    return {sources.ids[position]};
  }

  __device__ RowMap map() const { return {num_rows, row_for_bad_ids ? 0 : kNoRow}; }

  __device__ const uint8_t* address_of(int64_t id) const {
    return map().holds(id) ? data + id * row_bytes : id == kPadding ? nullptr : row_for_bad_ids;
  }

  __device__ Row locate(const Sources&, Entry entry) const {
    return Row::at(address_of(entry.id), format, dim);
  }

  __device__ uint32_t alignment(const Sources&) const {
    return reinterpret_cast<uintptr_t>(data) >> size_shift(format) | dim;
  }
};

// Serves any lookup, at the price of more registers and shared memory.
template <class StoredRow>
struct GeneralSource : OfOneFormat {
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

  PlainSource<StoredRow> table;

  __device__ static GeneralSource of(const Sources& sources, int64_t feature, uint32_t dim) {
    return {{}, PlainSource<StoredRow>::of(sources, feature, dim)};
  }

  __device__ Entry fetch(const Sources& sources, int64_t position) const {
    Entry entry = {sources.ids[position]};
    if (table.is_cached) entry.location = sources.cache_locations[position];
    if (const auto* weights = static_cast<const Sum*>(sources.sample_weights)) {
      entry.weight = __ldg(weights + position);
    }
    return entry;
  }

  __device__ RowMap map() const { return table.map(); }

  __device__ Row locate(const Sources& sources, const Entry& entry) const {
    const uint8_t* data = table.address_of(entry.id);
    Format format = table.format;
    if (entry.location != kCacheMiss) {
      format = sources.cache.format;
      data = sources.cache.locate(entry.location, table.dim);
    }
    // A row that is not there adds nothing, even if its weight is NaN.
    return {StoredRow::at(data, format, table.dim), data ? entry.weight : 0};
  }

  __device__ uint32_t alignment(const Sources& sources) const {
    const RowSlots& cache = sources.cache;
    const uint32_t of_cache =
        reinterpret_cast<uintptr_t>(cache.data) >> size_shift(cache.format) | cache.width;
    return table.alignment(sources) | (table.is_cached ? of_cache : 0);
  }
};

}  // namespace serrate::embedding
