// For each id, its row among the rows of all tables, and an "info" that says where it came from.
//
// A block owns a tile of ids, whatever bags they are in. Two warps search for the bags of its first
// and its last id, and every thread then searches between those.

#include "common/divisor.cuh"
#include "common/search.cuh"

namespace serrate::embedding {

enum class Info : uint8_t {
  kSample,    // feature * info_stride + sample
  kMapped,    // the bag's entry in bag_infos
  kPosition,  // position * info_stride + feature
  kPlace,     // the same, with the position in the bag
};

struct LinearizeArgs {
  Indices ids;
  Indices offsets;
  Indices first_rows;  // of each feature's table, and then the number of rows
  Indices bag_infos;   // or none; where batch sizes vary, these hold each bag's feature
  MutableIndices rows;
  MutableIndices infos;
  Divisor batch_size;
  uint64_t info_stride;
  uint32_t feature_shift;  // in bag_infos
  Info info;
};

static_assert(sizeof(LinearizeArgs) == 224);

namespace {

constexpr int kThreads = 256;
constexpr int kIdsPerThread = 4;
constexpr int kTileSize = kThreads * kIdsPerThread;

// An id outside every bag gets the row after the last, and the info -1.
__device__ void linearize(const LinearizeArgs& args, int64_t position, int64_t id, int64_t bag) {
  const uint64_t num_features = args.first_rows.size - 1;
  auto [feature, sample] = args.batch_size.divide_narrow(bag);
  uint32_t bag_info = 0;
  if (args.bag_infos.size > 0 && is_real(bag, args.offsets)) {
    bag_info = args.bag_infos[bag];
    feature = uint64_t{bag_info} >> args.feature_shift;
  }
  if (!is_real(bag, args.offsets) || feature >= num_features) {
    args.rows.set(position, args.first_rows[num_features]);
    return args.infos.set(position, -1);
  }
  const uint64_t place = position - (args.info == Info::kPlace ? uint64_t(args.offsets[bag]) : 0);
  args.rows.set(position, static_cast<uint64_t>(args.first_rows[feature]) + id);
  args.infos.set(position, args.info == Info::kSample   ? feature * args.info_stride + sample
                           : args.info == Info::kMapped ? bag_info
                                                        : place * args.info_stride + feature);
}

__global__ __launch_bounds__(kThreads) void linearize_kernel(
    const __grid_constant__ LinearizeArgs args) {
  __shared__ SegmentRange range;
  __shared__ int32_t starts[kTileSize];  // of the bags after the first, in the tile
  const int64_t first = int64_t{blockIdx.x} * kTileSize;
  const int size = min(args.ids.size - first, int64_t{kTileSize});

  int64_t ids[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    ids[i] = args.ids[first + min(i * kThreads + int(threadIdx.x), size - 1)];
  }
  if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
    const int64_t bag = find_as_warp(first + warp * (size - 1), args.offsets);
    if (threadIdx.x % kWarpSize == 0) (warp ? range.last : range.first) = bag;
  }
  __syncthreads();

  // Unless many bags are empty, the search runs in shared memory, and in 32 bits.
  const int64_t num_starts = range.last - range.first;
  const bool are_staged = num_starts <= kTileSize;
  for (int i = threadIdx.x; are_staged && i < num_starts; i += kThreads) {
    starts[i] = clamp(args.offsets[range.first + 1 + i], first + size) - first;
  }
  __syncthreads();
  const int first_step = are_staged && num_starts > 0 ? 1 << (31 - __clz(num_starts)) : 0;
  int passed[kIdsPerThread] = {};
  for (int step = first_step; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kIdsPerThread; ++i) {
      const int probe = min(passed[i] + step, int(num_starts));
      if (starts[probe - 1] <= i * kThreads + int(threadIdx.x)) passed[i] = probe;
    }
  }
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    const int64_t position = first + i * kThreads + threadIdx.x;
    if (position >= args.ids.size) return;
    const int64_t bag = are_staged ? range.first + passed[i] : range.find(position, args.offsets);
    linearize(args, position, ids[i], bag);
  }
}

}  // namespace

extern "C" cudaError_t serrate_linearize(const LinearizeArgs& args, cudaStream_t stream) {
  return launch(linearize_kernel, {ceil_div(args.ids.size, kTileSize), kThreads}, stream, args);
}

}  // namespace serrate::embedding
