// Finds the runs of equal keys in a sorted list.
//
//   keys [3, 3, 5, 8, 8, 8]  ->  values [3, 5, 8, 0, 0, 0], lengths [2, 1, 3, 0, 0, 0],
//                                starts [0, 2, 3, 6, 6, 6, 6], and 3 runs
//
// A head is the position at which a run begins. In both kernels a block owns the same tiles of
// keys. The first marks their heads in a bitmap, and sums them up. In the second a block learns
// from all the summaries where its runs go, so no block waits for another. Memory limits the speed.

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::embedding {

struct RunsArgs {         // [rust]
  Indices keys;           // There is at least one, and there are fewer than 2^31.
  int64_t* widened_keys;  // This may be null.
  MutableIndices values;  // Runs for which these have no room are left out.
  int32_t* lengths;       // There are as many as values, unless this is null.
  int32_t* starts;        // There is one more, unless this is null.
  int32_t* num_runs;
};

namespace {

constexpr int kThreads = 256;
constexpr int kKeysPerThread = 8;  // They make one byte of the bitmap.
constexpr int kTileSize = kThreads * kKeysPerThread;
constexpr int kMaxBlocks = 1024;  // Each block reads the summaries of all.

// The number of heads in a range of keys, and the position of the first.
struct alignas(8) Summary {
  uint32_t count = 0;
  uint32_t first = INT32_MAX;

  __device__ Summary operator+(Summary other) const {
    return {count + other.count, min(first, other.first)};
  }
};

struct Heads {
  Summary* summaries;  // Each block has one.
  uint32_t* bitmap;    // It covers whole tiles.
  uint32_t num_tiles;
  uint32_t tiles_per_block;

  __device__ uint32_t first_tile() const { return blockIdx.x * tiles_per_block; }
  __device__ uint32_t end_tile() const { return min(first_tile() + tiles_per_block, num_tiles); }
};

// Only the block's first thread gets the result.
__device__ Summary sum_in_block(Summary summary) {
  using Reduce = cub::BlockReduce<Summary, kThreads>;
  __shared__ Reduce::TempStorage storage;
  return Reduce(storage).Reduce(summary, [](Summary left, Summary right) { return left + right; });
}

__global__ __launch_bounds__(kThreads) void mark_kernel(const __grid_constant__ RunsArgs args,
                                                        const Heads heads) {
  const uint32_t last = args.keys.size - 1;
  Summary summary;
  for (uint32_t tile = heads.first_tile(); tile < heads.end_tile(); ++tile) {
    const auto position_of = [&](int i) { return tile * kTileSize + i * kThreads + threadIdx.x; };
    int64_t keys[kKeysPerThread], previous[kKeysPerThread];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      keys[i] = args.keys[min(position_of(i), last)];
      previous[i] = args.keys[min(position_of(i) - 1, last)];
    }
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      const uint32_t position = position_of(i);
      const bool is_head = position == 0 || keys[i] != previous[i];
      const uint32_t bits = __ballot_sync(kWholeWarp, is_head);
      if (position % kWarpSize == 0) heads.bitmap[position / kWarpSize] = bits;
      if (is_head) summary = summary + Summary{1, position};
      if (args.widened_keys && position <= last) args.widened_keys[position] = keys[i];
    }
  }
  summary = sum_in_block(summary);
  if (threadIdx.x == 0) heads.summaries[blockIdx.x] = summary;
}

__device__ void write_run(const RunsArgs& args, int64_t run, int64_t value, uint32_t start,
                          uint32_t end) {
  if (args.starts && run <= args.values.size) args.starts[run] = start;
  if (run >= args.values.size) return;
  args.values.set(run, value);
  if (args.lengths) args.lengths[run] = end - start;
}

__global__ __launch_bounds__(kThreads) void describe_kernel(const __grid_constant__ RunsArgs args,
                                                            const Heads heads) {
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ Summary of_later_blocks;
  __shared__ uint32_t starts[kTileSize + 1];
  const uint32_t size = args.keys.size;

  Summary later = {0, size};
  uint32_t num_runs = 0, unused;
#pragma unroll 4
  for (uint32_t block = threadIdx.x; block < gridDim.x; block += kThreads) {
    const Summary summary = heads.summaries[block];
    num_runs += summary.count;
    if (block > blockIdx.x) later = later + summary;
  }
  later = sum_in_block(later);
  if (threadIdx.x == 0) of_later_blocks = later;
  Scan(scan).ExclusiveSum(num_runs, unused, num_runs);
  __syncthreads();
  later = of_later_blocks;

  if (thread_in_grid() == 0) *args.num_runs = num_runs;
  // The zeros start at a multiple of the block's size, since writes that split sectors are slow.
  const int64_t first_zero = num_runs / kThreads * kThreads + thread_in_grid();
  for (int64_t run = first_zero; run <= args.values.size; run += gridDim.x * kThreads) {
    if (run >= num_runs) write_run(args, run, 0, size, size);
  }

  // The tiles go backwards, so that the end of a tile's last run is known.
  for (uint32_t tile = heads.end_tile(); tile-- > heads.first_tile();) {
    const uint32_t byte = tile * kThreads + threadIdx.x;
    uint32_t bits = reinterpret_cast<const uint8_t*>(heads.bitmap)[byte], slot, count;
    Scan(scan).ExclusiveSum(__popc(bits), slot, count);
    for (; bits; bits &= bits - 1) starts[slot++] = byte * kKeysPerThread + __ffs(bits) - 1;
    if (threadIdx.x == 0) starts[count] = later.first;
    __syncthreads();

    later = {later.count + count, starts[0]};
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
      write_run(args, num_runs - later.count + i, args.keys[starts[i]], starts[i], starts[i + 1]);
    }
    __syncthreads();
  }
}

}  // namespace

extern "C" cudaError_t serrate_runs(const WithScratch<RunsArgs>& call, cudaStream_t stream) {
  const uint32_t num_tiles = ceil_div(call.args.keys.size, kTileSize);
  const uint32_t tiles_per_block = ceil_div(num_tiles, kMaxBlocks);
  const Grid grid = {ceil_div(num_tiles, tiles_per_block), kThreads};
  if (!call.scratch) {
    *call.scratch_bytes = grid.num_blocks * sizeof(Summary) + size_t{num_tiles} * kThreads;
    return cudaSuccess;
  }
  auto* summaries = static_cast<Summary*>(call.scratch);
  auto* bitmap = reinterpret_cast<uint32_t*>(summaries + grid.num_blocks);
  const Heads heads = {summaries, bitmap, num_tiles, tiles_per_block};
  const cudaError_t status = launch(mark_kernel, grid, stream, call.args, heads);
  return status ? status : launch(describe_kernel, grid, stream, call.args, heads);
}

}  // namespace serrate::embedding
