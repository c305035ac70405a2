// Divides a contiguous output among blocks, so that any mix of lengths fills the GPU alike.
//
// A *unit* is the 1 to 16 bytes that one load fetches. A *span* is a sequence of units that one
// look-up locates, usually a row, and all spans are equally long. The output is cut into equal
// *tiles*, one for each block, with no regard for spans. A block first looks up each span of its
// tile into a table in shared memory, and then produces the units from that table.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "common/launch.cuh"

namespace serrate::jagged {

// On an H100, blocks of 128 threads hide each other's look-ups up to 5% better than blocks of 256.
constexpr int kTileThreads = 128;  // [rust]

struct OutputShape {  // [rust: private]
  int64_t num_units;
  Divisor units_per_span;
  uint32_t max_spans_per_tile;  // This is a multiple of 16.
};

// The slot of a span in the table. Neighbouring threads read spans that are up to 16 apart, and the
// gaps keep those in different banks.
__host__ __device__ inline uint32_t slot_of(uint32_t span) { return span + span / 16; }

struct Tiling {
  OutputShape shape;
  uint32_t period;   // The units in a span, or in a tile if that has fewer.
  uint32_t inverse;  // 2^31 / period, rounded up.
  uint32_t units_per_tile;
  uint32_t table_slots;

  // `max_units_per_tile` is a multiple of 16, up to 2^14.
  Tiling(const OutputShape& shape, uint32_t max_units_per_tile)
      : shape(shape),
        period(std::min<uint64_t>(shape.units_per_span.value, max_units_per_tile)),
        inverse(ceil_div(int64_t{1} << 31, period)),
        units_per_tile(std::min(max_units_per_tile, period * shape.max_spans_per_tile)),
        table_slots(slot_of(ceil_div(units_per_tile, period)) + 1) {}

  Grid grid(size_t bytes_per_span) const {
    return {ceil_div(shape.num_units, units_per_tile), kTileThreads, table_slots * bytes_per_span};
  }
};

// The block's tile. Its units and spans count from 0, which keeps the arithmetic in 32 bits: with
// narrow units, integer instructions are what limits the speed.
class Tile {
 public:
  int64_t first_unit;
  int64_t first_span;
  uint32_t num_units;
  uint32_t num_spans;
  uint32_t period;
  // Columns stay below `period`. So where spans are longer than tiles, the columns of span 0
  // count from this far into it.
  int64_t skipped;

  // A block may have several tables, if their entries have one type.
  __device__ explicit Tile(const Tiling& tiling, uint32_t table = 0)
      : period(tiling.period), inverse_(tiling.inverse), first_slot_(table * tiling.table_slots) {
    const OutputShape& shape = tiling.shape;
    first_unit = int64_t{blockIdx.x} * tiling.units_per_tile;
    num_units = min(shape.num_units - first_unit, int64_t{tiling.units_per_tile});
    const auto [span, column] = shape.units_per_span.divide(first_unit);
    first_span = span;
    lead_ = period - min(shape.units_per_span.value - column, uint64_t{period});
    skipped = column - lead_;
    num_spans = span_and_column(num_units - 1).quotient + 1;
  }

  __device__ Division<uint32_t> span_and_column(uint32_t unit) const {
    const uint32_t span = __umulhi(2 * (lead_ + unit), inverse_);
    return {span, lead_ + unit - span * period};
  }

  template <class Entry>
  __device__ Entry& entry(uint32_t span) const {
    extern __shared__ uint4 dynamic_shared_memory[];
    return reinterpret_cast<Entry*>(dynamic_shared_memory)[first_slot_ + slot_of(span)];
  }

 private:
  uint32_t inverse_;
  uint32_t first_slot_;
  uint32_t lead_;  // The column of unit 0.
};

}  // namespace serrate::jagged
