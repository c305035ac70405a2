// inverse[permute[i]] = i, with a thread for each i. Launches limit the speed.
//
// A list that is no permutation leaves places unnamed, and names others twice. So the inverse is
// zeroed first, and the largest i wins. A short list does both in one block and one launch.

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::sparse {

struct InvertArgs {
  Indices permute;  // one or more
  void* inverse;    // in that dtype
};

static_assert(sizeof(InvertArgs) == 40);

namespace {

constexpr int kThreads = 1024;
constexpr int kMaxItemsOfLoneThread = 4;

template <class T>
__global__ __launch_bounds__(kThreads) void invert_kernel(const InvertArgs args) {
  const uint64_t i = thread_in_grid(), size = args.permute.size;
  if (i >= size) return;
  const uint64_t place = args.permute[i];
  if (place < size) atomicMax(static_cast<T*>(args.inverse) + place, T(i));
}

template <class T, int ItemsPerThread>
__global__ __launch_bounds__(kThreads) void lone_block_kernel(const InvertArgs args) {
  __shared__ uint32_t inverse[kThreads * ItemsPerThread];
  const uint32_t size = args.permute.size;
  const auto item = [](int k) { return k * kThreads + threadIdx.x; };
  uint64_t places[ItemsPerThread];
#pragma unroll
  for (int k = 0; k < ItemsPerThread; ++k) {
    places[k] = item(k) < size ? args.permute[item(k)] : size;
    inverse[item(k)] = 0;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < ItemsPerThread; ++k) {
    if (places[k] < size) atomicMax(&inverse[places[k]], item(k));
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
    return launch(lone_block_kernel<T, 1>, {1, num_threads}, stream, args);
  }
  if (size <= kThreads * kMaxItemsOfLoneThread) {
    return launch(lone_block_kernel<T, kMaxItemsOfLoneThread>, {1, kThreads}, stream, args);
  }
  const cudaError_t status = cudaMemsetAsync(args.inverse, 0, size * sizeof(T), stream);
  return status ? status : launch(invert_kernel<T>, Grid::of_threads(size, kThreads), stream, args);
}

}  // namespace

extern "C" cudaError_t serrate_invert(const InvertArgs& args, cudaStream_t stream) {
  return (args.permute.is_int64 ? invert<unsigned long long> : invert<unsigned>)(args, stream);
}

}  // namespace serrate::sparse
