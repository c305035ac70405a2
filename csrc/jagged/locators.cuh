// Where in its source each piece of a gather's output comes from.
//
// With offsets [0, 2, 2, 6] and a max length of 3, the rows 0..5 of jagged values sit at
//
//   0 1 .
//   . . .
//   2 3 4     in the dense tensor, and row 5 is dropped.
//
// A locator is the one place that must distrust offsets: whatever they hold, it yields units
// inside the source, or padding.
#pragma once

#include "common/access.cuh"
#include "jagged/segments.cuh"

namespace serrate::jagged {

// For each piece of a tile: the byte offset at which it begins in the source, and how many of its
// units come from there. The rest of it is padding.
class Origins {
 public:
  using Entry = uint64_t;

  __device__ Origins(const Tile& tile, int64_t unit_stride)
      : tile_(tile), unit_stride_(unit_stride) {}

  __device__ void set(uint32_t piece, int64_t offset, int64_t num_units) const {
    const int64_t skipped = piece == 0 ? tile_.skipped : 0;
    const int64_t num_left = clamp(num_units - skipped, tile_.period);
    entries()[piece] = num_left ? pack(offset + skipped * unit_stride_, num_left) : 0;
  }

  // The run's first `num_copied` rows come from `offset` on, and the others are padding.
  __device__ void set(const Run& run, uint32_t num_copied, int64_t offset, int64_t stride) const {
    Entry* rows = entries() + run.first_row;
    Entry entry = pack(offset, tile_.period);
    for (uint32_t i = 0; i < run.num_rows; ++i, entry += stride) {
      rows[i] = i < num_copied ? entry : 0;
    }
    if (run.first_row == 0 && num_copied > 0) rows[0] += tile_.skipped * unit_stride_;
  }

  // Returns `padding`, or reads the tile's unit from `source`.
  template <class Unit>
  __device__ Unit load(const char* source, uint32_t unit, Unit padding) const {
    const auto [piece, column] = tile_.piece_and_column(unit);
    const Entry entry = entries()[piece];
    const char* address = source + (entry & kOffsetMask) + column * unit_stride_;
    return column < static_cast<uint32_t>(entry >> kOffsetBits) ? serrate::load<Unit>(address)
                                                                : padding;
  }

 private:
  static constexpr int kOffsetBits = 48;
  static constexpr Entry kOffsetMask = (Entry{1} << kOffsetBits) - 1;

  __device__ static Entry pack(Entry offset, Entry num_units) {
    return num_units << kOffsetBits | offset;
  }

  __device__ static Entry* entries() { return Tile::table<Entry>(); }

  const Tile& tile_;
  int64_t unit_stride_;
};

// How many rows of a run lie before position `limit`.
__device__ inline uint32_t rows_before(uint64_t limit, uint64_t position, uint32_t num_rows) {
  return position < limit ? min(limit - position, uint64_t{num_rows}) : 0;
}

// Walks down the levels, from a dense position to the row of `values` that sits there.
//
// Where the units of consecutive rows are evenly spaced, a piece is a whole segment of the last
// level. Then a narrow row costs no more to locate than a wide one.
struct FromJagged {
  struct Level {
    Indices offsets;
    Divisor pieces_per_segment;
    int64_t num_children;  // segments of the next level, or rows of `values`
  };

  Level levels[kMaxLevels];
  int64_t num_levels;
  int64_t row_stride;  // of `values`, in bytes
  int64_t rows_per_piece;
  int64_t units_per_row;

  struct Rows {
    uint64_t first;
    int64_t count;
  };

  __device__ Rows rows_of(int64_t piece) const {
    auto [item, rest] = levels[0].pieces_per_segment.divide(piece);
    for (int depth = 0;; ++depth) {
      const bool is_last = depth + 1 == num_levels;
      Division<uint64_t> position = {rest, 0};
      if (!is_last) position = levels[depth + 1].pieces_per_segment.divide(rest);
      const Level& level = levels[depth];
      const uint64_t end = clamp(level.offsets[item + 1], level.num_children);
      item = level.offsets[item] + position.quotient;
      if (item >= end) return {};
      if (is_last) return {item, min(static_cast<int64_t>(end - item), rows_per_piece)};
      rest = position.remainder;
    }
  }

  __device__ void locate(const Tile& tile, const Origins& origins) const {
    for (uint32_t piece = threadIdx.x; piece < tile.num_pieces; piece += kTileThreads) {
      const Rows rows = rows_of(tile.first_piece + piece);
      origins.set(piece, rows.first * row_stride, rows.count * units_per_row);
    }
  }
};

// Searches up the levels, from a row of `values` to its dense position.
struct FromDense {
  struct Level {
    Indices offsets;
    uint64_t max_length;
    int64_t stride;  // of this level's dim in `dense`, in bytes
  };

  Level levels[kMaxLevels];
  int64_t num_levels;
  int64_t batch_stride;  // in bytes

  static constexpr int64_t kDropped = -1;

  // Where in `dense` a segment of the last level begins.
  __device__ int64_t offset_of(int64_t item, const SegmentRange* ranges) const {
    if (!is_real(item, levels[num_levels - 1].offsets)) return kDropped;
    int64_t offset = 0;
    for (int depth = num_levels - 2; depth >= 0; --depth) {
      const Level& level = levels[depth];
      const int64_t segment = ranges[depth].find(item, level.offsets);
      if (!is_real(segment, level.offsets)) return kDropped;
      const uint64_t position = static_cast<uint64_t>(item) - level.offsets[segment];
      if (position >= level.max_length) return kDropped;
      offset += position * level.stride;
      item = segment;
    }
    return offset + item * batch_stride;
  }

  __device__ void locate(const Tile& tile, const Origins& origins) const {
    const auto offsets_at = [&](int depth) -> const Indices& { return levels[depth].offsets; };
    const SegmentRange* ranges = ranges_of(tile, num_levels, offsets_at);
    const Level& last = levels[num_levels - 1];
    visit_runs(tile, last.offsets, ranges[num_levels - 1], [&](const Run& run) {
      const int64_t offset = offset_of(run.segment, ranges);
      const uint64_t limit = offset == kDropped ? 0 : last.max_length;
      origins.set(run, rows_before(limit, run.position, run.num_rows),
                  offset + run.position * last.stride, last.stride);
    });
  }
};

// Segment i of the output is segment `indices[i]` of the source.
struct FromSelection {
  Indices output_offsets;
  Indices indices;
  Indices source_offsets;
  uint64_t num_source_rows;
  int64_t row_stride;  // in bytes

  __device__ void locate(const Tile& tile, const Origins& origins) const {
    visit_runs(tile, output_offsets, [&](const Run& run) {
      const int64_t index = is_real(run.segment, output_offsets) ? indices[run.segment] : -1;
      const uint64_t row =
          is_real(index, source_offsets) ? source_offsets[index] + run.position : num_source_rows;
      origins.set(run, rows_before(num_source_rows, row, run.num_rows), row * row_stride,
                  row_stride);
    });
  }
};

// The source has the output's shape, and its rows are in evenly spaced groups.
struct InOrder {
  Divisor rows_per_group;
  int64_t group_stride;  // in bytes
  int64_t row_stride;    // in bytes

  __device__ int64_t offset_of(int64_t row) const {
    const auto [group, row_in_group] = rows_per_group.divide(row);
    return group * group_stride + row_in_group * row_stride;
  }

  __device__ void locate(const Tile& tile, const Origins& origins) const {
    for (uint32_t row = threadIdx.x; row < tile.num_pieces; row += kTileThreads) {
      origins.set(row, offset_of(tile.first_piece + row), INT64_MAX);
    }
  }
};

// Chosen at run time. A block asks once, so a kernel for each kind would be no faster.
struct Locator {
  enum class Kind : uint64_t { kFromJagged, kFromDense, kFromSelection, kInOrder } kind;
  union {
    FromJagged from_jagged;
    FromDense from_dense;
    FromSelection from_selection;
    InOrder in_order;
  };

  // The whole block calls this, and can then read the origins.
  __device__ void locate(const Tile& tile, const Origins& origins) const {
    if (kind == Kind::kFromJagged) {
      from_jagged.locate(tile, origins);
    } else if (kind == Kind::kFromDense) {
      from_dense.locate(tile, origins);
    } else if (kind == Kind::kFromSelection) {
      from_selection.locate(tile, origins);
    } else {
      in_order.locate(tile, origins);
    }
    __syncthreads();
  }
};

static_assert(sizeof(FromJagged) == 480);
static_assert(sizeof(FromDense) == 400);
static_assert(sizeof(FromSelection) == 112);
static_assert(sizeof(Locator) == 488);

}  // namespace serrate::jagged
