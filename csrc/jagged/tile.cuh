// How a contiguous output is shared out, so that any distribution of lengths fills the GPU alike.
//
// The output is a sequence of equally long *pieces*, such as rows, and a piece is a sequence of
// *units*, which are what one load fetches. It is cut into *tiles* of equal size, one per block,
// with no regard for pieces. A block first looks each piece of its tile up, into a table in shared
// memory, and then produces the units from that table.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "common/launch.cuh"

namespace serrate::jagged {

// On an H100, blocks of 128 threads hide each other's look-ups up to 5% better than blocks of 256.
constexpr int kTileThreads = 128;

struct Extent {
  int64_t num_units;
  Divisor units_per_piece;
};

// Where a piece is in the table. Neighbouring threads read pieces that are up to 16 apart, and the
// gaps keep those in different banks.
__host__ __device__ inline uint32_t slot_of(uint32_t piece) { return piece + piece / 16; }

struct Tiling {
  Extent extent;
  uint32_t period;   // the units in a piece, or in a tile if those are fewer
  uint32_t inverse;  // 2^31 / period, rounded up
  uint32_t units_per_tile;
  uint32_t table_slots;

  // Takes a multiple of 16, up to 2^14.
  Tiling(const Extent& extent, uint32_t max_units_per_tile)
      : extent(extent),
        period(std::min<uint64_t>(extent.units_per_piece.value, max_units_per_tile)),
        inverse(ceil_div(int64_t{1} << 31, period)),
        units_per_tile(std::min(max_units_per_tile, period * most_pieces(extent))),
        table_slots(slot_of(ceil_div(units_per_tile, period)) + 1) {}

  // Short pieces are slow to look up, so their tiles shrink: to bound the table, and for a small
  // output until there are enough of them to fill a GPU. A multiple of 16.
  static uint32_t most_pieces(const Extent& extent) {
    constexpr int64_t kWantedTiles = 2048, kLargestTable = 2048;
    const int64_t num_pieces = extent.num_units / extent.units_per_piece.value;
    const int64_t rounds = ceil_div(num_pieces, kWantedTiles * kTileThreads);
    return std::min(rounds * kTileThreads, kLargestTable);
  }

  Grid grid(size_t bytes_per_piece) const {
    return {ceil_div(extent.num_units, units_per_tile), kTileThreads,
            table_slots * bytes_per_piece};
  }
};

// The block's tile. Its units and pieces count from 0, which keeps the arithmetic in 32 bits: with
// narrow units, integer instructions are what limits the speed.
class Tile {
 public:
  int64_t first_unit;
  int64_t first_piece;
  uint32_t num_units;
  uint32_t num_pieces;
  uint32_t period;
  // Columns stay below `period`. So where pieces are longer than tiles, the columns of piece 0
  // count from this far into it.
  int64_t skipped;

  // A block may have several tables, with one kind of entry.
  __device__ explicit Tile(const Tiling& tiling, uint32_t table = 0)
      : period(tiling.period), inverse_(tiling.inverse), first_slot_(table * tiling.table_slots) {
    const Extent& extent = tiling.extent;
    first_unit = int64_t{blockIdx.x} * tiling.units_per_tile;
    num_units = min(extent.num_units - first_unit, int64_t{tiling.units_per_tile});
    const auto [piece, column] = extent.units_per_piece.divide(first_unit);
    first_piece = piece;
    lead_ = period - min(extent.units_per_piece.value - column, uint64_t{period});
    skipped = column - lead_;
    num_pieces = piece_and_column(num_units - 1).quotient + 1;
  }

  __device__ Division<uint32_t> piece_and_column(uint32_t unit) const {
    const uint32_t piece = __umulhi(2 * (lead_ + unit), inverse_);
    return {piece, lead_ + unit - piece * period};
  }

  template <class Entry>
  __device__ Entry& entry(uint32_t piece) const {
    extern __shared__ uint4 dynamic_shared_memory[];
    return reinterpret_cast<Entry*>(dynamic_shared_memory)[first_slot_ + slot_of(piece)];
  }

 private:
  uint32_t inverse_;
  uint32_t first_slot_;
  uint32_t lead_;  // the column of unit 0
};

}  // namespace serrate::jagged
