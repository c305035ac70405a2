// Makes the bounds of `bounds.cuh`, and zeroes the rows that take no part.

#include <cub/block/block_scan.cuh>

#include "jagged/bmm/bounds.cuh"

namespace serrate::jagged {

struct BoundsArgs {  // [rust]
  Indices offsets;
  int64_t num_rows;
  int64_t count;
  MutableIndices lists;  // This many rows, and then as many first slots.
  uint32_t log2_chunk_rows;
};

struct ClearArgs {  // [rust]
  Bounds bounds;
  void* output;
  int64_t num_rows;
  int64_t packets_per_row;  // A packet has 16 bytes.
};

namespace {

constexpr int kThreads = 1024;
constexpr int kItems = 9;  // A batch of 8192 takes one round.
constexpr int kRowsPerBlock = 2048;

// One block takes the running maximum. A product spends far longer on each segment.
__global__ __launch_bounds__(kThreads) void bounds_kernel(const BoundsArgs args) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  int64_t carry = 0;
  for (int64_t base = 0; base < args.count; base += kThreads * kItems) {
    // Ascending offsets, as all good ones are, need no scan and are read coalesced.
    const auto bound = [&](int64_t index) {
      const int64_t stated = args.offsets[clamp(index - 1, args.offsets.size - 1)];
      const int64_t inside =
          index > args.offsets.size ? args.num_rows : clamp(stated, args.num_rows);
      return index <= 0 ? 0 : max(inside, carry);
    };
    int64_t bounds[kItems];
    bool ascend = true;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      bounds[i] = bound(base + i * kThreads + threadIdx.x);
      ascend &= bounds[i] >= bound(base + i * kThreads + threadIdx.x - 1);
    }
    const int64_t last = bound(base + kThreads * kItems - 1);
    const bool all_ascend = __syncthreads_and(ascend);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (!all_ascend) {
        const auto larger = [](int64_t left, int64_t right) { return max(left, right); };
        Scan(storage).InclusiveScan(max(bounds[i], carry), bounds[i], larger, carry);
        __syncthreads();
      }
      if (const int64_t index = base + i * kThreads + threadIdx.x; index < args.count) {
        args.lists.set(index, bounds[i]);
        args.lists.set(args.count + index, (bounds[i] >> args.log2_chunk_rows) + index);
      }
    }
    carry = max(carry, last);
  }
}

__global__ __launch_bounds__(kThreads) void clear_kernel(const ClearArgs args) {
  const Indices& rows = args.bounds.rows;
  const int64_t first = int64_t{blockIdx.x} * kRowsPerBlock;
  const int64_t last = min(first + kRowsPerBlock, args.num_rows);
  // Each warp takes its own segments.
  for (int64_t segment = find_as_warp(first, rows) + threadIdx.x / kWarpSize;
       is_real(segment, rows) && rows[segment] < last; segment += kThreads / kWarpSize) {
    const int64_t begin = max(rows[segment] + args.bounds.length_of(segment), first);
    const int64_t end = min(rows[segment + 1], last) * args.packets_per_row;
    for (int64_t i = begin * args.packets_per_row + threadIdx.x % kWarpSize; i < end;
         i += kWarpSize) {
      static_cast<uint4*>(args.output)[i] = {};
    }
  }
}

}  // namespace

extern "C" cudaError_t serrate_make_bounds(const BoundsArgs& args, cudaStream_t stream) {
  return launch(bounds_kernel, Grid{1, kThreads}, stream, args);
}

extern "C" cudaError_t serrate_clear_dropped_rows(const ClearArgs& args, cudaStream_t stream) {
  return launch(clear_kernel, Grid{ceil_div(args.num_rows, kRowsPerBlock), kThreads}, stream, args);
}

}  // namespace serrate::jagged
