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
constexpr int kInFlight = 3;
constexpr int kRowsPerBlock = 2048;

// One block does it all, since a product spends far longer on each segment.
__global__ __launch_bounds__(kThreads) void bounds_kernel(const BoundsArgs args) {
  const auto stated = [&](int64_t index) {
    const int64_t offset = args.offsets[clamp(index - 1, args.offsets.size - 1)];
    return index <= 0                  ? 0
           : index > args.offsets.size ? args.num_rows
                                       : clamp(offset, args.num_rows);
  };
  const auto write = [&](int64_t index, int64_t bound) {
    if (index >= args.count) return;
    args.lists.set(index, bound);
    args.lists.set(args.count + index, (bound >> args.log2_chunk_rows) + index);
  };
  bool ascend = true;
#pragma unroll 1
  for (int64_t first = threadIdx.x; first < args.count; first += kInFlight * kThreads) {
    int64_t bounds[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      bounds[i] = stated(first + i * kThreads);
      ascend &= bounds[i] >= stated(first + i * kThreads - 1);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) write(first + i * kThreads, bounds[i]);
  }
  if (__syncthreads_and(ascend)) return;

  // Only bad offsets need their running maximum.
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  const auto larger = [](int64_t left, int64_t right) { return max(left, right); };
#pragma unroll 1
  for (int64_t first = 0, carry = 0, bound; first < args.count; first += kThreads) {
    Scan(storage).InclusiveScan(max(stated(first + threadIdx.x), carry), bound, larger, carry);
    write(first + threadIdx.x, bound);
    __syncthreads();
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
