// The Source of served tables, whose formats only the device knows.
//
// All rows of a block have one format, so the branch on it is taken once for a bag, and not for
// each row.
#pragma once

#include "embedding/lookup/sources.cuh"

namespace serrate::embedding {

struct PlainServedRow {
  using Sum = float;
  static constexpr int kMaxWidth = 8;

  const uint8_t* data;
};

struct alignas(16) WeightedServedRow : PlainServedRow {
  float weight;
};

// Only a *general* source has weights, pruning or a cache, which cost registers.
template <bool IsGeneral>
struct ServedSource {
  using Row = std::conditional_t<IsGeneral, WeightedServedRow, PlainServedRow>;
  static constexpr bool kIsWeighted = IsGeneral;
  static constexpr bool kIsServed = true;

  struct Entry {
    int64_t id;
    int64_t location = kCacheMiss;
    float weight = 1;
  };

  ServedTable table;
  RowMap ids;
  MapRange pruned;
  uint32_t dim;
  bool is_aligned;

  __device__ static ServedSource of(const Sources& sources, int64_t feature, uint32_t dim) {
    ServedTable table = sources.served.of(sources.tables, feature, dim);
    const RowSlots& cache = sources.cache;
    table.is_cached &= cache.data && ServedLayout::row_bytes(table.format, dim) <= cache.width;
    uint32_t address_bits = reinterpret_cast<uintptr_t>(table.data) | table.stride;
    if (table.is_cached) address_bits |= reinterpret_cast<uintptr_t>(cache.data) | cache.width;
    const uint32_t word_bytes = has_codes(table.format) ? 4 : min(bits_of(table.format), 16u);

    const MapRange pruned = IsGeneral ? sources.pruning.of(feature) : MapRange{};
    const uint64_t num_ids = pruned.size > 0 ? sources.num_ids[feature] : table.num_rows;
    const bool is_aligned = (address_bits & (word_bytes - 1)) == 0;
    return {table, RowMap::of(num_ids, sources.bad_ids), pruned, dim, is_aligned};
  }

  __device__ Entry fetch(const Sources& sources, int64_t position) const {
    Entry entry = {sources.ids[position]};
    if constexpr (IsGeneral) {
      if (table.is_cached) entry.location = sources.cache_locations[position];
      if (const auto* weights = static_cast<const float*>(sources.sample_weights)) {
        entry.weight = __ldg(weights + position);
      }
    }
    return entry;
  }

  __device__ RowMap map() const { return ids; }

  __device__ Row locate(const Sources& sources, const Entry& entry) const {
    uint64_t row = ids.row_of(entry.id);
    if constexpr (IsGeneral) row = sources.pruning.row_of(pruned, row);
    // A row that is not there adds nothing, even if its weight is NaN.
    if (row >= table.num_rows) return {};
    const uint8_t* data = table.data + row * table.stride;
    if constexpr (IsGeneral) {
      const bool is_hit = uint64_t(entry.location) < sources.cache.num_slots;
      return {{is_hit ? sources.cache.data + entry.location * sources.cache.width : data},
              entry.weight};
    } else {
      return {data};
    }
  }

  __device__ uint32_t alignment(const Sources&) const { return is_aligned ? dim : 1; }

  __device__ AnyServedRow readable(const Sources& sources, const Row& row) const {
    return {row.data, table.format, sources.served.fp8};
  }

  // Rows of floats, and those that are read a column at a time, get fewer in flight.
  template <int N, int RowsInFlight, class Function>
  __device__ auto with_reader(const Sources& sources, Function&& function) const {
    const auto with_format_of = [&](auto empty) {
      constexpr int kColumnBytes = sizeof(typename decltype(empty)::template Bits<N>) / N;
      constexpr int kRows = std::max(RowsInFlight / std::max(kColumnBytes, 1), 4);
      return function([=](const Row& row) { return empty.moved_to(row.data); }, Constant<kRows>{});
    };
    if constexpr (N < AnyServedRow::kMaxWidth) {
      return with_format_of(readable(sources, Row{}));
    } else {
      return readable(sources, Row{}).visit(with_format_of);
    }
  }
};

}  // namespace serrate::embedding
