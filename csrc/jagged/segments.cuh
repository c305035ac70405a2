// Finds the segments of all the rows of a tile.
#pragma once

#include "common/access.cuh"
#include "common/search.cuh"
#include "jagged/tile.cuh"

namespace serrate::jagged {

// The most levels of offsets that a jagged tensor may have.
constexpr int kMaxLevels = 8;  // [rust]

// How many of a tile's rows from `position` on may lie before `limit`.
__device__ inline uint32_t rows_before(uint64_t limit, uint64_t position) {
  return position < limit ? min(limit - position, uint64_t{UINT32_MAX}) : 0;
}

// Returns the value that another lane holds. The whole warp calls this.
template <class T>
__device__ T of_lane(const T& value, int lane) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_sync(kWholeWarp, word, lane);
  return bit_cast<T>(words);
}

// Finds, for each level, the segments that hold a tile's rows. The whole block calls this.
//
// A search from scratch would cost every row some twenty dependent loads. So two warps search for
// the first and the last row, and all other searches stay between their results.
template <class OffsetsAt>
__device__ const SegmentRange* ranges_of(const Tile& tile, int num_levels, OffsetsAt offsets_at) {
  __shared__ SegmentRange ranges[kMaxLevels];
  if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
    int64_t item = tile.first_span + warp * (tile.num_spans - 1);
    for (int depth = num_levels - 1; depth >= 0; --depth) {
      item = find_as_warp(item, offsets_at(depth));
      if (threadIdx.x % kWarpSize == 0) (warp ? ranges[depth].last : ranges[depth].first) = item;
    }
  }
  __syncthreads();
  return ranges;
}

// Writes each lane's run into the table: a short run by that lane, and a long one by the warp.
template <class Run>
__device__ void fill_as_warp(const Tile& tile, uint32_t first_row, uint32_t num_rows,
                             const Run& run) {
  using Entry = decltype(run[0]);
  constexpr uint32_t kLongestShort = 12;
  const bool is_long = num_rows > kLongestShort;
#pragma unroll 1
  for (uint32_t i = 0; i < (is_long ? 0 : num_rows); ++i) tile.entry<Entry>(first_row + i) = run[i];

  for (uint32_t lanes = __ballot_sync(kWholeWarp, is_long); lanes != 0; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    const Run long_run = of_lane(run, owner);
    const uint32_t first = of_lane(first_row, owner), count = of_lane(num_rows, owner);
#pragma unroll 1
    for (uint32_t i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) {
      tile.entry<Entry>(first + i) = long_run[i];
    }
  }
}

// Whether each thread should take a segment and not a row, because a search for each of many rows
// would limit the speed. That needs segments that are not mostly empty, and that do not overlap.
// The whole block calls this.
__device__ inline bool suits_segments(const Tile& tile, const Indices& offsets,
                                      const SegmentRange& range) {
  const uint64_t last = range.last - range.first;
  if (tile.num_spans <= kTileThreads || last >= 4 * tile.num_spans) return false;
  bool overlaps = false;
#pragma unroll 4
  for (uint32_t i = threadIdx.x + 1; i < static_cast<uint32_t>(last); i += kTileThreads) {
    overlaps |= offsets[range.first + i] > offsets[range.first + i + 1];
  }
  return !__syncthreads_or(overlaps);
}

template <class RunFrom>
__device__ void fill_by_segment(const Tile& tile, const Indices& offsets, const SegmentRange& range,
                                RunFrom run_from) {
  const auto start_of = [&](uint32_t i) -> uint32_t {
    const int64_t offset = max(offsets[range.first + i], tile.first_span);
    return min(offset - tile.first_span, int64_t{tile.num_spans});
  };
  // Neighbours go to different warps, so that all share the work of a few long segments.
  constexpr int kWarps = kTileThreads / kWarpSize;
  const uint32_t rank = threadIdx.x % kWarpSize * kWarps + threadIdx.x / kWarpSize;
  const uint32_t last = range.last - range.first;
  for (uint32_t i = rank; i - rank <= last; i += kTileThreads) {
    uint32_t first_row = 0, num_rows = 0;
    decltype(run_from(0, 0)) run = {};
    if (i <= last) {
      first_row = i == 0 ? 0 : start_of(i);
      num_rows = (i == last ? tile.num_spans : start_of(i + 1)) - first_row;
      run = run_from(range.first + i, first_row);
    }
    fill_as_warp(tile, first_row, num_rows, run);
  }
}

// Looks up the rows of a tile into its table. The whole block calls this, and can then read the
// table.
//
// `describe(segment, position)` returns a *run*, which describes the rows from that position to the
// end of the segment. `run[i]` is the entry for the i-th of them. Under bad offsets the position
// may be any value at all.
template <class Describe>
__device__ void look_up_rows(const Tile& tile, const Indices& offsets, const SegmentRange& range,
                             Describe describe) {
  const auto run_from = [&](int64_t segment, uint32_t row) {
    const uint64_t start = offsets[max(segment, int64_t{0})];
    return describe(segment, tile.first_span + row - start);
  };

  if (suits_segments(tile, offsets, range)) {
    fill_by_segment(tile, offsets, range, run_from);
  } else {
    for (uint32_t row = threadIdx.x; row < tile.num_spans; row += kTileThreads) {
      const int64_t segment = range.find(tile.first_span + row, offsets);
      tile.entry<decltype(describe(0, 0)[0])>(row) = run_from(segment, row)[0];
    }
  }
  __syncthreads();
}

// Looks up the rows of a tile that has only one level of offsets.
template <class Describe>
__device__ void look_up_rows(const Tile& tile, const Indices& offsets, Describe describe) {
  const auto offsets_at = [&](int) -> const Indices& { return offsets; };
  look_up_rows(tile, offsets, *ranges_of(tile, 1, offsets_at), describe);
}

}  // namespace serrate::jagged
