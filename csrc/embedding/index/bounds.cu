// Counts, and repairs in place, offsets that are out of order and ids that are out of range.
//
// The first kernel only looks at the offsets. If they are in order, as they nearly always are, each
// block of the second owns a tile of ids, and memory limits the speed. If not, each offset is
// increased to the largest one before it. That is a scan, on which the ids' features depend, so
// then one block does all the work. The outcome never depends on timing.

#include <cstdio>
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "common/search.cuh"
#include "embedding/batch/rows.cuh"

namespace serrate::embedding {

struct BoundsArgs {  // [rust]
  MutableIndices ids;
  MutableIndices offsets;
  Indices rows_per_table;  // Each feature has an entry.
  Indices first_bags;      // Without these, each feature has `batch_size` bags.
  int64_t batch_size;
  unsigned long long* num_faults;  // This may be null.
  bool repairs;                    // If it counts as well, it prints one of the faults.
};

namespace {

constexpr int kThreads = 256;
constexpr int kItemsPerThread = 8;
constexpr int kTileSize = kThreads * kItemsPerThread;

// The offset of each feature's first bag. The very last offset counts as the number of ids.
struct FeatureOffsets {
  const BoundsArgs& args;

  __device__ int64_t operator[](int64_t feature) const {
    const int64_t last = args.offsets.size - 1;
    const int64_t bag =
        args.first_bags.size ? clamp(args.first_bags[feature], last) : feature * args.batch_size;
    return bag < last ? args.offsets[bag] : args.ids.size;
  }
};

__device__ __noinline__ void report(const BoundsArgs& args, bool is_id, int64_t position,
                                    int64_t value) {
  if (args.num_faults && atomicAdd(args.num_faults, 1) == 0 && args.repairs) {
    printf("bounds_check_indices: %s[%lld] = %lld is out of bounds, and was replaced\n",
           is_id ? "indices" : "offsets", (long long)position, (long long)value);
  }
}

__device__ void check_offset(const BoundsArgs& args, int64_t bag, int64_t offset, int64_t right) {
  if (offset == right) return;
  report(args, false, bag, offset);
  if (args.repairs) args.offsets.set(bag, right);
}

// Each block says whether its offsets, but for the very last, are out of order.
__global__ __launch_bounds__(kThreads) void inspect_kernel(const __grid_constant__ BoundsArgs args,
                                                           bool* is_disordered) {
  if (thread_in_grid() == 0 && args.num_faults) *args.num_faults = 0;
  bool is_wrong = false;
#pragma unroll 4
  for (int64_t bag = thread_in_grid(); bag < args.offsets.size - 1; bag += gridDim.x * kThreads) {
    const int64_t offset = args.offsets[bag], previous = args.offsets[max(bag - 1, int64_t{0})];
    is_wrong |= (offset < previous) | (static_cast<uint64_t>(offset) > args.ids.size);
  }
  is_wrong = __syncthreads_or(is_wrong);
  if (threadIdx.x == 0) is_disordered[blockIdx.x] = is_wrong;
}

__device__ void order_offsets(const BoundsArgs& args) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  const auto larger = [](int64_t left, int64_t right) { return max(left, right); };
  int64_t largest = 0;
  for (int64_t first = 0; first < args.offsets.size - 1; first += kThreads) {
    const int64_t bag = first + threadIdx.x;
    const bool is_bag = bag < args.offsets.size - 1;
    const int64_t offset = is_bag ? args.offsets[bag] : 0;
    int64_t right = max(clamp(offset, args.ids.size), largest);
    Scan(scan).InclusiveScan(right, right, larger, largest);
    if (is_bag) check_offset(args, bag, offset, right);
    __syncthreads();
  }
}

__device__ void check_ids(const BoundsArgs& args, int64_t tile) {
  const int64_t first = tile * kTileSize + threadIdx.x, num_features = args.rows_per_table.size;
  int64_t ids[kItemsPerThread];
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    ids[i] = args.ids[min(first + i * kThreads, args.ids.size - 1)];
  }
  const FeatureOffsets offsets = {args};
  int64_t feature = -1, feature_end = 0, num_rows = 0;
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int64_t position = first + i * kThreads;
    if (position >= args.ids.size) return;
    if (position >= feature_end) {
      feature = SegmentRange{feature, num_features}.find(position, offsets);
      feature_end = feature < num_features ? offsets[feature + 1] : INT64_MAX;
      num_rows = args.rows_per_table[clamp(feature, num_features - 1)];
    }
    const bool is_in_a_bag = 0 <= feature && feature < num_features;
    if (is_in_a_bag && (ids[i] < kPadding || ids[i] >= max(num_rows, int64_t{0}))) {
      report(args, true, position, ids[i]);
      if (args.repairs) args.ids.set(position, 0);
    }
  }
}

__global__ __launch_bounds__(kThreads) void check_kernel(const __grid_constant__ BoundsArgs args,
                                                         bool* is_disordered, int num_inspectors) {
  const int64_t num_tiles = ceil_div(args.ids.size, kTileSize), last = args.offsets.size - 1;
  if (thread_in_grid() == 0) check_offset(args, last, args.offsets[last], args.ids.size);

  int64_t end = min(blockIdx.x + int64_t{1}, num_tiles);
  if (__syncthreads_or(threadIdx.x < num_inspectors && is_disordered[threadIdx.x])) {
    if (blockIdx.x > 0) return;
    order_offsets(args);
    end = num_tiles;
  }
  for (int64_t tile = blockIdx.x; tile < end; ++tile) check_ids(args, tile);
}

}  // namespace

extern "C" cudaError_t serrate_check_bounds(const WithScratch<BoundsArgs>& call,
                                            cudaStream_t stream) {
  const BoundsArgs& args = call.args;
  const int num_inspectors = std::min<int64_t>(ceil_div(args.offsets.size, 2 * kThreads), kThreads);
  auto* flags = static_cast<bool*>(call.scratch);
  if (!flags) {
    *call.scratch_bytes = num_inspectors;
    return cudaSuccess;
  }
  const cudaError_t status =
      launch(inspect_kernel, {num_inspectors, kThreads}, stream, args, flags);
  const Grid grid = {std::max<int64_t>(ceil_div(args.ids.size, kTileSize), 1), kThreads};
  return status ? status : launch(check_kernel, grid, stream, args, flags, num_inspectors);
}

}  // namespace serrate::embedding
