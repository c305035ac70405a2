// Cuts a list into tiles, none of which spans two of its segments. Only the keys within each
// segment are out of order.
//
// A batch's keys come table by table. Sorting each table's on their own takes only the bits that
// number its rows, and so fewer passes.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/search.cuh"

namespace serrate {

constexpr int kMaxSortSegments = 1024;  // [rust]

// A segment's keys reach from its lowest to below the next one's. Any other key in it counts as
// missing: it goes to the end of the segment, and becomes `missing_key`.
struct SortSegments {   // [rust: Default]
  Indices starts;       // Whatever these hold, each position is in exactly one segment.
  Indices lowest_keys;  // They never fall. Neighbours that have the same are one segment.
  uint32_t missing_key;
};

// The keys of one block, and the segment that they are in.
struct alignas(16) SortTile {
  uint32_t start;
  uint32_t size;
  uint32_t segment_start;
  uint32_t first_tile;  // The segment has the tiles `first_tile..end_tile`.
  uint32_t end_tile;
  uint32_t lowest_key;
  uint32_t key_range;
};

// Where a segment begins, among the positions and among the keys.
struct SegmentBoundary {
  uint32_t position;
  uint32_t key;
};

struct EarlierBoundary {
  __device__ SegmentBoundary operator()(SegmentBoundary left, SegmentBoundary right) const {
    return {min(left.position, right.position), min(left.key, right.key)};
  }
};

// One block describes all tiles. Each segment gets one to spare, so a division numbers them.
static __global__ __launch_bounds__(kMaxSortSegments) void tiles_kernel(const SortSegments segments,
                                                                        const uint32_t size,
                                                                        const uint32_t tile_size,
                                                                        SortTile* tiles) {
  using Scan = cub::BlockScan<SegmentBoundary, kMaxSortSegments, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ SegmentBoundary boundaries[kMaxSortSegments + 1];
  __shared__ uint32_t first_tiles[kMaxSortSegments + 1];

  // A segment that continues its neighbour takes the next boundary, and so is empty. The scan runs
  // backwards.
  const uint32_t count = segments.starts.size, own = kMaxSortSegments - 1 - threadIdx.x;
  const SegmentBoundary end = {size, segments.missing_key};
  SegmentBoundary boundary = end;
  if (own < count) {
    const uint32_t position = own == 0 ? 0 : clamp(segments.starts[own], size);
    const uint32_t key = segments.lowest_keys[own];
    if (own == 0 || key != segments.lowest_keys[own - 1]) boundary = {position, key};
  }
  Scan(scan).InclusiveScan(boundary, boundary, EarlierBoundary{});
  const auto note = [&](uint32_t segment, SegmentBoundary start) {
    boundaries[segment] = start;
    first_tiles[segment] = start.position / tile_size + segment;
  };
  note(own, boundary);
  if (own == 0) note(kMaxSortSegments, end);
  __syncthreads();

  for (uint32_t tile = threadIdx.x; tile < first_tiles[count]; tile += kMaxSortSegments) {
    const uint32_t segment = SegmentRange{0, count - 1}.find(tile, first_tiles);
    const SegmentBoundary low = boundaries[segment], high = boundaries[segment + 1];
    const uint32_t first_tile = first_tiles[segment];
    const uint32_t start = min(low.position + (tile - first_tile) * tile_size, high.position);
    tiles[tile] = {start,
                   min(high.position - start, tile_size),
                   low.position,
                   first_tile,
                   first_tiles[segment + 1],
                   low.key,
                   high.key - low.key};
  }
}

}  // namespace serrate
