// Sets inverse[permute[i]] = i, with a thread for each i. Launches limit the speed.
//
// A list that is not a permutation omits some indices and repeats others. So the inverse is zeroed
// first, and the largest i wins. For a short list, one block does both in one launch.

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::sparse {

struct InvertArgs {  // [rust]
  Indices permute;   // There is at least one entry.
  void* inverse;     // The inverse has the dtype of `permute`.
};

namespace {

constexpr int kThreads = 1024;
constexpr int kMaxItemsPerThread = 4;

template <class T>
__global__ __launch_bounds__(kThreads) void invert_kernel(const InvertArgs args) {
  const uint64_t i = thread_in_grid(), size = args.permute.size;
  if (i >= size) return;
  const uint64_t target = args.permute[i];
  if (target < size) atomicMax(static_cast<T*>(args.inverse) + target, T(i));
}

template <class T, int ItemsPerThread>
__global__ __launch_bounds__(kThreads) void single_block_kernel(const InvertArgs args) {
  __shared__ uint32_t inverse[kThreads * ItemsPerThread];
  const uint32_t size = args.permute.size;
  const auto item = [](int k) { return k * kThreads + threadIdx.x; };
  uint64_t targets[ItemsPerThread];
#pragma unroll
  for (int k = 0; k < ItemsPerThread; ++k) {
    targets[k] = item(k) < size ? args.permute[item(k)] : size;
    inverse[item(k)] = 0;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < ItemsPerThread; ++k) {
    if (targets[k] < size) atomicMax(&inverse[targets[k]], item(k));
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < ItemsPerThread; ++k) {
    if (item(k) < size) static_cast<T*>(args.inverse)[item(k)] = inverse[item(k)];
  }
}

template <class T>
cudaError_t invert(const InvertArgs& args, cudaStream_t stream) {
  const int64_t size = args.permute.size;
  if (size <= kThreads) {
    const int num_threads = ceil_div(size, kWarpSize) * kWarpSize;
    return launch(single_block_kernel<T, 1>, {1, num_threads}, stream, args);
  }
  if (size <= kThreads * kMaxItemsPerThread) {
    return launch(single_block_kernel<T, kMaxItemsPerThread>, {1, kThreads}, stream, args);
  }
  const cudaError_t status = cudaMemsetAsync(args.inverse, 0, size * sizeof(T), stream);
  return status ? status : launch(invert_kernel<T>, Grid::of_threads(size, kThreads), stream, args);
}

}  // namespace

extern "C" cudaError_t serrate_invert(const InvertArgs& args, cudaStream_t stream) {
  return (args.permute.is_int64 ? invert<unsigned long long> : invert<unsigned>)(args, stream);
}

}  // namespace serrate::sparse
