// Prefix sums of int32 or int64 rows, which wrap on overflow.
//
// All three forms are one inclusive scan, of the input with `shift` zeros in front:
//   inclusive  [2, 0, 3] -> [2, 2, 5]      shift 0
//   exclusive  [2, 0, 3] -> [0, 2, 2]      shift 1
//   complete   [2, 0, 3] -> [0, 2, 2, 5]   shift 1, one more output
//
// A batch has few lengths, and launches are most of the cost. So a block scans a whole row, in one
// launch and with no scratch. Long rows go to CUB's device-wide scan, one after the other.

#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/block/block_load.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/device/device_scan.cuh>

#include "common/launch.cuh"

namespace serrate {

struct CumsumArgs {  // [rust]
  const void* input;
  int64_t row_stride;  // Both strides are in elements.
  int64_t column_stride;
  void* output;  // A contiguous `[num_rows, width]`.
  int64_t num_rows;
  int64_t width;
  int64_t shift;
  bool is_int64;
};

namespace {

constexpr int kThreads = 512;
constexpr int kItemsPerThread = 9;  // It is odd, so that the transpose has no bank conflicts.
constexpr int kItemsPerTile = kThreads * kItemsPerThread;

template <class T>
struct ShiftedRow {
  const T* data;
  int64_t stride;
  int64_t shift;

  __host__ __device__ T operator()(int64_t column) const {
    return column < shift ? 0 : data[(column - shift) * stride];
  }
};

template <class T>
__host__ __device__ auto input_row(const CumsumArgs& args, int64_t row) {
  const T* data = static_cast<const T*>(args.input) + row * args.row_stride;
  return thrust::make_transform_iterator(thrust::counting_iterator<int64_t>(0),
                                         ShiftedRow<T>{data, args.column_stride, args.shift});
}

template <class T>
__host__ __device__ T* output_row(const CumsumArgs& args, int64_t row) {
  return static_cast<T*>(args.output) + row * args.width;
}

template <class T>
__global__ __launch_bounds__(kThreads) void block_scan_kernel(const CumsumArgs args) {
  using Load = cub::BlockLoad<T, kThreads, kItemsPerThread, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Store = cub::BlockStore<T, kThreads, kItemsPerThread, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  __shared__ union {
    typename Load::TempStorage load;
    typename Scan::TempStorage scan;
    typename Store::TempStorage store;
  } shared;

  T total = 0;
  auto total_before = [&](T tile_total) { return (total += tile_total) - tile_total; };
  for (int64_t first = 0; first < args.width; first += kItemsPerTile) {
    const int count = min(args.width - first, int64_t{kItemsPerTile});
    T items[kItemsPerThread];
    Load(shared.load).Load(input_row<T>(args, blockIdx.x) + first, items, count, T{0});
    __syncthreads();
    Scan(shared.scan).InclusiveSum(items, items, total_before);
    __syncthreads();
    Store(shared.store).Store(output_row<T>(args, blockIdx.x) + first, items, count);
    __syncthreads();
  }
}

template <class T>
cudaError_t device_scan(const WithScratch<CumsumArgs>& call, cudaStream_t stream) {
  const CumsumArgs& cumsum = call.args;
#if CUB_VERSION < 200800  // Older versions count items with an int.
  if (cumsum.width > INT32_MAX) return cudaErrorNotSupported;
#endif
  for (int64_t row = 0; row < cumsum.num_rows; ++row) {
    const cudaError_t status =
        cub::DeviceScan::InclusiveSum(call.scratch, *call.scratch_bytes, input_row<T>(cumsum, row),
                                      output_row<T>(cumsum, row), cumsum.width, stream);
    if (status != cudaSuccess || !call.scratch) return status;
  }
  return cudaSuccess;
}

}  // namespace

extern "C" cudaError_t serrate_block_scan(const CumsumArgs& args, cudaStream_t stream) {
  const auto kernel = args.is_int64 ? block_scan_kernel<uint64_t> : block_scan_kernel<uint32_t>;
  return launch(kernel, {args.num_rows, kThreads}, stream, args);
}

extern "C" cudaError_t serrate_device_scan(const WithScratch<CumsumArgs>& call,
                                           cudaStream_t stream) {
  return (call.args.is_int64 ? device_scan<uint64_t> : device_scan<uint32_t>)(call, stream);
}

}  // namespace serrate
