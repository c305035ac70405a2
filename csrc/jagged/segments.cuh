// Finds the segments that rows belong to.
//
// Offsets [2, 3, 3, 6] have the segments 0, 1 and 2. Here they also have a segment -1, with the
// rows before 2, and a segment 3, with those from 6 on, so that every row has one. Whatever the
// offsets hold, a search ends, and ends in one of those.
#pragma once

#include "common/indices.cuh"
#include "jagged/tile.cuh"

namespace serrate::jagged {

constexpr int kMaxLevels = 8;

__device__ inline bool is_real(int64_t segment, const Indices& offsets) {
  return segment >= 0 && segment < offsets.size - 1;
}

// The segments first..last, among which one thread searches.
struct SegmentRange {
  int64_t first;
  int64_t last;

  __device__ static SegmentRange all(const Indices& offsets) { return {-1, offsets.size - 1}; }

  __device__ int64_t find(int64_t item, const Indices& offsets) const {
    int64_t low = first, high = last;
    while (low < high) {
      const int64_t middle = (low + high + 1) >> 1;
      if (offsets[middle] <= item) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Takes a single load if the item is in the first segment.
  __device__ int64_t find_near_first(int64_t item, const Indices& offsets) const {
    int64_t low = first, step = 1;
    for (; low + step <= last && offsets[low + step] <= item; step *= 2) low += step;
    return SegmentRange{low, min(low + step - 1, last)}.find(item, offsets);
  }
};

// Searches 32 ways at a time. The whole warp calls this.
__device__ inline int64_t find_as_warp(int64_t item, const Indices& offsets) {
  const int lane = threadIdx.x % kWarpSize;
  int64_t low = -1;
  for (int64_t num_above = offsets.size; num_above > 0;) {
    const int64_t step = (num_above + kWarpSize - 1) >> 5;
    const int64_t probe = (lane + 1) * step;
    const bool has_started = probe <= num_above && offsets[low + probe] <= item;
    const int64_t passed = __popc(__ballot_sync(kWholeWarp, has_started)) * step;
    low += passed;
    num_above = min(step - 1, num_above - passed);
  }
  return low;
}

// For each level, the segments that hold a tile's rows. The whole block calls this.
//
// A search from scratch would cost every row some twenty dependent loads. So two warps search for
// the first and the last row, and all other searches stay between their results.
template <class OffsetsAt>
__device__ const SegmentRange* ranges_of(const Tile& tile, int num_levels, OffsetsAt offsets_at) {
  __shared__ SegmentRange ranges[kMaxLevels];
  if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
    int64_t item = tile.first_piece + warp * (tile.num_pieces - 1);
    for (int depth = num_levels - 1; depth >= 0; --depth) {
      item = find_as_warp(item, offsets_at(depth));
      if (threadIdx.x % kWarpSize == 0) (warp ? ranges[depth].last : ranges[depth].first) = item;
    }
  }
  __syncthreads();
  return ranges;
}

// Rows that follow each other in one segment.
struct Run {
  int64_t segment;
  uint64_t position;   // of the first row in its segment: any value at all, under bad offsets
  uint32_t first_row;  // in the tile
  uint32_t num_rows;
};

// Cuts a tile whose pieces are rows into runs, and has one thread visit each. A thread takes a few
// consecutive rows, so it searches once and then steps from segment to segment.
template <class Visit>
__device__ void visit_runs(const Tile& tile, const Indices& offsets, const SegmentRange& range,
                           Visit visit) {
  // Odd, so that threads that fill a table write to different banks.
  const uint32_t share = (tile.num_pieces + kTileThreads - 1) / kTileThreads | 1;
  uint32_t row = threadIdx.x * share;
  const uint32_t stop = min(row + share, tile.num_pieces);
  if (row >= stop) return;

  int64_t segment = range.find(tile.first_piece + row, offsets);
  while (true) {
    const int64_t item = tile.first_piece + row;
    const uint64_t start = offsets[max(segment, int64_t{0})];
    const uint64_t end = segment + 1 < offsets.size ? offsets[segment + 1] : INT64_MAX;
    const uint32_t num_rows = min(end - item - 1, uint64_t{stop - row - 1}) + 1;
    visit(Run{segment, item - start, row, num_rows});
    if ((row += num_rows) == stop) return;
    const SegmentRange later = {min(segment + 1, offsets.size - 1), range.last};
    segment = later.find_near_first(item + num_rows, offsets);
  }
}

// The same for offsets of one level. The whole block calls this.
template <class Visit>
__device__ void visit_runs(const Tile& tile, const Indices& offsets, Visit visit) {
  const auto offsets_at = [&](int) -> const Indices& { return offsets; };
  visit_runs(tile, offsets, *ranges_of(tile, 1, offsets_at), visit);
}

}  // namespace serrate::jagged
