// A *locator* finds where in the source each span of a gather's output comes from.
//
// With offsets [0, 2, 2, 6] and a max length of 3, the rows 0..5 of jagged values sit at
//
//   0 1 .
//   . . .
//   2 3 4     in the dense tensor, and row 5 is dropped.
//
// A locator is the only code in a gather that must distrust offsets: whatever they hold, it yields
// units inside the source, or padding.
#pragma once

#include "jagged/segments.cuh"

namespace serrate::jagged {

// Where a span comes from: the byte offset at which it begins in the source, and how many of its
// units are there. The rest of it is padding.
struct Origin {
  static constexpr int kOffsetBits = 48;

  uint64_t bits;

  __device__ static Origin of(uint64_t offset, uint64_t num_units) {
    return {num_units << kOffsetBits | offset};
  }
  __device__ uint64_t offset() const { return bits & ((uint64_t{1} << kOffsetBits) - 1); }
  __device__ uint32_t num_units() const { return bits >> kOffsetBits; }
};

// A tile's table of origins.
struct Origins {
  const Tile& tile;
  int64_t unit_stride;  // The bytes from one unit of a span to the next, in the source.

  // Fills the table. `describe` maps a span of the output to its SourceSpan.
  template <class Describe>
  __device__ void look_up_spans(Describe describe) const {
    for (uint32_t span = threadIdx.x; span < tile.num_spans; span += kTileThreads) {
      const auto [offset, num_units] = describe(tile.first_span + span);
      const int64_t skipped = span == 0 ? tile.skipped : 0;
      const int64_t num_left = clamp(num_units - skipped, tile.period);
      of(span) = num_left ? Origin::of(offset + skipped * unit_stride, num_left) : Origin{};
    }
    __syncthreads();
  }

  // After a table was filled with whole rows, moves the first origin to where the tile begins.
  __device__ void skip_into_first_row() const {
    if (tile.skipped == 0) return;
    if (threadIdx.x == 0 && of(0).num_units()) of(0).bits += tile.skipped * unit_stride;
    __syncthreads();
  }

  // Reads a unit of the tile from `source`, or returns `padding`.
  template <class Unit>
  __device__ Unit load(const char* source, uint32_t unit, Unit padding) const {
    const auto [span, column] = tile.span_and_column(unit);
    const Origin origin = of(span);
    const char* address = source + origin.offset() + column * unit_stride;
    if (column >= origin.num_units()) return padding;
    // Streaming leaves the L1 cache to the offsets, but a narrow unit's line is needed again.
    return sizeof(Unit) == kMaxAccessBytes ? load_streaming<Unit>(address)
                                           : serrate::load<Unit>(address);
  }

  __device__ Origin& of(uint32_t span) const { return tile.entry<Origin>(span); }
};

// Evenly spaced rows of the source, and then padding.
struct RowRun {
  Origin first;
  int64_t stride;
  uint32_t num_copied;

  __device__ Origin operator[](uint32_t row) const {
    return {row < num_copied ? first.bits + row * stride : 0};
  }
};

// A byte offset in the source, and the number of units there.
struct SourceSpan {
  int64_t offset;
  int64_t num_units;
};

struct FromJaggedLevel {  // [rust: Default]
  Indices offsets;
  Divisor spans_per_segment;
  int64_t num_children;  // The segments of the next level, or the rows of `values`.
};

// Walks down the levels, from a dense position to the row of `values` that sits there.
//
// Where the units of consecutive rows are evenly spaced, a span is a whole segment of the last
// level. Then a narrow row costs no more to locate than a wide one.
struct FromJagged {  // [rust]
  FromJaggedLevel levels[kMaxLevels];
  int64_t num_levels;
  int64_t row_stride;  // The bytes between two rows of `values`.
  int64_t rows_per_span;
  int64_t units_per_row;

  __device__ SourceSpan describe(int64_t span) const {
    auto [item, rest] = levels[0].spans_per_segment.divide(span);
    for (int depth = 0;; ++depth) {
      const bool is_last = depth + 1 == num_levels;
      Division<uint64_t> position = {rest, 0};
      if (!is_last) position = levels[depth + 1].spans_per_segment.divide(rest);
      const FromJaggedLevel& level = levels[depth];
      const uint64_t end = clamp(level.offsets[item + 1], level.num_children);
      item = level.offsets[item] + position.quotient;
      if (item >= end) return {};
      if (is_last) {
        const int64_t row = item, num_rows = min(static_cast<int64_t>(end - item), rows_per_span);
        return {row * row_stride, num_rows * units_per_row};
      }
      rest = position.remainder;
    }
  }

  __device__ void locate(const Origins& origins) const {
    origins.look_up_spans([this](int64_t span) { return describe(span); });
  }
};

struct FromDenseLevel {  // [rust: Default]
  Indices offsets;
  uint64_t max_length;
  int64_t stride;  // The stride of this level's dim in `dense`, in bytes.
};

// Searches up the levels, from a row of `values` to its dense position.
struct FromDense {  // [rust]
  FromDenseLevel levels[kMaxLevels];
  int64_t num_levels;
  int64_t batch_stride;  // The stride in bytes.

  static constexpr int64_t kDropped = -1;

  // The byte offset in `dense` at which a segment of the last level begins, or kDropped.
  __device__ int64_t offset_of(int64_t item, const SegmentRange* ranges) const {
    if (!is_real(item, levels[num_levels - 1].offsets)) return kDropped;
    int64_t offset = 0;
    for (int depth = num_levels - 2; depth >= 0; --depth) {
      const FromDenseLevel& level = levels[depth];
      const int64_t segment = ranges[depth].find(item, level.offsets);
      if (!is_real(segment, level.offsets)) return kDropped;
      const uint64_t position = static_cast<uint64_t>(item) - level.offsets[segment];
      if (position >= level.max_length) return kDropped;
      offset += position * level.stride;
      item = segment;
    }
    return offset + item * batch_stride;
  }

  __device__ void locate(const Origins& origins) const {
    const Tile& tile = origins.tile;
    const auto offsets_at = [&](int depth) -> const Indices& { return levels[depth].offsets; };
    const SegmentRange* ranges = ranges_of(tile, num_levels, offsets_at);
    const FromDenseLevel& last = levels[num_levels - 1];
    look_up_rows(
        tile, last.offsets, ranges[num_levels - 1], [&](int64_t segment, uint64_t position) {
          const int64_t offset = offset_of(segment, ranges);
          return RowRun{Origin::of(offset + position * last.stride, tile.period), last.stride,
                        offset == kDropped ? 0 : rows_before(last.max_length, position)};
        });
    origins.skip_into_first_row();
  }
};

// Segment i of the output is segment `indices[i]` of the source.
struct FromSelection {  // [rust]
  Indices output_offsets;
  Indices indices;
  Indices source_offsets;
  uint64_t num_source_rows;
  int64_t row_stride;  // The stride in bytes.

  __device__ void locate(const Origins& origins) const {
    look_up_rows(origins.tile, output_offsets, [&](int64_t segment, uint64_t position) {
      const int64_t index = is_real(segment, output_offsets) ? indices[segment] : -1;
      if (!is_real(index, source_offsets)) return RowRun{};
      const uint64_t row = source_offsets[index] + position;
      return RowRun{Origin::of(row * row_stride, origins.tile.period), row_stride,
                    rows_before(num_source_rows, row)};
    });
    origins.skip_into_first_row();
  }
};

// Row i of the output is row `picks[i]` of the source.
struct FromPicks {  // [rust]
  Indices picks;
  uint64_t num_source_rows;
  int64_t row_stride;  // The stride in bytes.

  __device__ void locate(const Origins& origins) const {
    origins.look_up_spans([this](int64_t row) {
      const int64_t pick = picks[row];
      return uint64_t(pick) < num_source_rows ? SourceSpan{pick * row_stride, INT64_MAX}
                                              : SourceSpan{};
    });
  }
};

// The source has the output's shape, and its rows are in evenly spaced groups.
struct InOrder {  // [rust: Default]
  Divisor rows_per_group;
  int64_t group_stride;  // The stride in bytes.
  int64_t row_stride;    // The stride in bytes.

  __device__ int64_t offset_of(int64_t row) const {
    const auto [group, row_in_group] = rows_per_group.divide(row);
    return group * group_stride + row_in_group * row_stride;
  }

  __device__ void locate(const Origins& origins) const {
    origins.look_up_spans([this](int64_t row) { return SourceSpan{offset_of(row), INT64_MAX}; });
  }
};

// [rust]
enum class LocatorKind : uint64_t { kFromJagged, kFromDense, kFromSelection, kFromPicks, kInOrder };

union LocatorUnion {  // [rust]
  FromJagged from_jagged;
  FromDense from_dense;
  FromSelection from_selection;
  FromPicks from_picks;
  InOrder in_order;
};

// A locator that is chosen at run time. A block asks once, so a kernel for each kind would be no
// faster.
struct AnyLocator {  // [rust]
  LocatorKind kind;
  LocatorUnion chosen;

  // The whole block calls this, and can then read the origins.
  __device__ void locate(const Origins& origins) const {
    if (kind == LocatorKind::kFromJagged) {
      chosen.from_jagged.locate(origins);
    } else if (kind == LocatorKind::kFromDense) {
      chosen.from_dense.locate(origins);
    } else if (kind == LocatorKind::kFromSelection) {
      chosen.from_selection.locate(origins);
    } else if (kind == LocatorKind::kFromPicks) {
      chosen.from_picks.locate(origins);
    } else {
      chosen.in_order.locate(origins);
    }
  }
};

}  // namespace serrate::jagged
