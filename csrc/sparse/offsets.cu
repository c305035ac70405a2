// Turns two lists of lengths into int64 offsets at once. A list may pick its lengths from another:
//
//   lengths [2, 0, 3,  1, 4, 1], two keys, picks [2, 0]  ->  [3, 2,  1, 1]  ->  [0, 3, 5, 6, 7]
//
// A block owns the same range of tiles of one list in both kernels. The first kernel sums each
// range. In the second, a block adds up the sums before its own, so no block waits for another.
// Short lists need only the second kernel. Launches limit the speed.

#include <algorithm>
#include <cub/block/block_exchange.cuh>
#include <cub/block/block_scan.cuh>

#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::sparse {

// One list of lengths, and its outputs.
struct ScanArgs {  // [rust: Default]
  Indices lengths;
  int64_t max_length;  // Lengths are clamped to 0..max_length, so that no sum overflows.
  int64_t count;
  int64_t* offsets;  // There are count + 1 offsets. Null means that there is no list.
  // The remaining fields apply only to a list that picks its lengths.
  int32_t* segments;  // Each picked length's index, or lengths.size for a pick out of range.
  Indices picks;
  Divisor num_picks;
  uint64_t batch_size;            // The number of lengths that each key has.
  MutableIndices picked_lengths;  // This output is optional.
};

struct OffsetsArgs {  // [rust]
  ScanArgs lists[2];
};

namespace {

constexpr int kThreads = 512;
constexpr int kItemsPerThread = 4;
constexpr int kTileSize = kThreads * kItemsPerThread;
constexpr int kMaxSingleBlockTiles = 2;

using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
using Items = int64_t[kItemsPerThread];

// Assigns a range of one list to each block.
struct BlockRanges {
  int64_t* totals;  // The sum of each block's range.
  int64_t items_per_block;
  uint32_t blocks_per_list;  // This is at most kThreads.

  __device__ uint32_t list() const { return blockIdx.x >= blocks_per_list; }
  __device__ uint32_t index_in_list() const { return blockIdx.x - list() * blocks_per_list; }
  __device__ int64_t begin() const { return index_in_list() * items_per_block; }
  __device__ int64_t end(const ScanArgs& list) const {
    return min(begin() + items_per_block, list.offsets ? list.count + 1 : 0);
  }
};

__device__ int64_t item_at(int64_t tile, int i) { return tile + i * kThreads + threadIdx.x; }

// No loop has a branch between its loads, so that they overlap.
__device__ void load_tile(const ScanArgs& list, int64_t tile, Items& segments, Items& lengths) {
  const int64_t none = list.lengths.size;
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) segments[i] = item_at(tile, i);
  if (list.segments) {
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      const auto [key, index] = list.num_picks.divide(segments[i]);
      const uint64_t pick = list.picks[index];
      segments[i] = pick < list.batch_size ? key * list.batch_size + pick : none;
    }
  }
  if (none > 0) {
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) lengths[i] = list.lengths[min(segments[i], none - 1)];
  }
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    if (segments[i] >= none || item_at(tile, i) >= list.count) lengths[i] = 0;
  }
}

__global__ __launch_bounds__(kThreads) void totals_kernel(const __grid_constant__ OffsetsArgs args,
                                                          const BlockRanges ranges) {
  __shared__ Scan::TempStorage scan;
  const ScanArgs& list = args.lists[ranges.list()];
  int64_t sum = 0;
  for (int64_t tile = ranges.begin(); tile < ranges.end(list); tile += kTileSize) {
    Items segments, lengths;
    load_tile(list, tile, segments, lengths);
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) sum += clamp(lengths[i], list.max_length);
  }
  Scan(scan).InclusiveSum(sum, sum);
  if (threadIdx.x == kThreads - 1) ranges.totals[blockIdx.x] = sum;
}

__global__ __launch_bounds__(kThreads) void offsets_kernel(const __grid_constant__ OffsetsArgs args,
                                                           const BlockRanges ranges) {
  using Exchange = cub::BlockExchange<int64_t, kThreads, kItemsPerThread>;
  __shared__ Exchange::TempStorage exchange;
  __shared__ Scan::TempStorage scan;
  const ScanArgs& list = args.lists[ranges.list()];

  int64_t total = 0, unused;
  if (ranges.index_in_list() > 0) {
    const bool has_total = threadIdx.x < ranges.index_in_list();
    const int64_t earlier = has_total ? ranges.totals[blockIdx.x - 1 - threadIdx.x] : 0;
    Scan(scan).ExclusiveSum(earlier, unused, total);
  }
  auto total_before = [&](int64_t of_tile) { return (total += of_tile) - of_tile; };

  for (int64_t tile = ranges.begin(); tile < ranges.end(list); tile += kTileSize) {
    Items segments, items;
    load_tile(list, tile, segments, items);
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      if (const int64_t item = item_at(tile, i); list.segments && item < list.count) {
        list.segments[item] = segments[i];
        if (list.picked_lengths.data) list.picked_lengths.set(item, items[i]);
      }
      items[i] = clamp(items[i], list.max_length);
    }
    __syncthreads();
    Exchange(exchange).StripedToBlocked(items, items);
    Scan(scan).ExclusiveSum(items, items, total_before);
    __syncthreads();
    Exchange(exchange).BlockedToStriped(items, items);
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      if (item_at(tile, i) <= list.count) list.offsets[item_at(tile, i)] = items[i];
    }
  }
}

}  // namespace

extern "C" cudaError_t serrate_list_offsets(const WithScratch<OffsetsArgs>& call,
                                            cudaStream_t stream) {
  const auto& [first, second] = call.args.lists;
  const int64_t num_tiles = ceil_div(std::max(first.count, second.count) + 1, kTileSize);
  const int64_t tiles_per_block =
      num_tiles <= kMaxSingleBlockTiles ? num_tiles : ceil_div(num_tiles, kThreads);
  const uint32_t blocks_per_list = ceil_div(num_tiles, tiles_per_block);
  const Grid grid = {(second.offsets ? 2 : 1) * blocks_per_list, kThreads};
  if (!call.scratch) {
    *call.scratch_bytes = grid.num_blocks * sizeof(int64_t);
    return cudaSuccess;
  }
  const BlockRanges ranges = {static_cast<int64_t*>(call.scratch), tiles_per_block * kTileSize,
                              blocks_per_list};
  if (blocks_per_list > 1) {
    if (const auto failure = launch(totals_kernel, grid, stream, call.args, ranges)) return failure;
  }
  return launch(offsets_kernel, grid, stream, call.args, ranges);
}

}  // namespace serrate::sparse
