// The helpers that every launcher needs. A launcher takes one struct of arguments and a stream,
// queues its kernels and returns their status. It neither allocates nor waits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace serrate {

constexpr int kWarpSize = 32;  // [rust]
constexpr unsigned kWholeWarp = 0xffffffff;

__host__ __device__ constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

__device__ inline int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

struct Grid {
  int64_t num_blocks;
  int threads_per_block;
  size_t shared_bytes = 0;

  static Grid of_threads(int64_t num_threads, int threads_per_block) {
    return {ceil_div(num_threads, threads_per_block), threads_per_block};
  }
};

// The arguments of a launcher that needs scratch memory, which is called twice.
template <class Args>
struct WithScratch {  // [rust: private]
  Args args;
  void* scratch;          // If this is null, the launcher only writes `scratch_bytes`.
  size_t* scratch_bytes;  // [rust: *mut usize] This points to host memory.
};

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                   const Parameters&... arguments) {
  if (grid.num_blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  // This does what <<<>>> does, but saves 0.2 us by not copying the arguments.
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(grid.num_blocks),
                   dim3(grid.threads_per_block), addresses, grid.shared_bytes, stream);
  return cudaGetLastError();
}

// All blocks of such a kernel run at once, so they may wait for each other.
template <class Args>
cudaError_t launch_cooperative(void (*kernel)(Args), const Grid& grid, cudaStream_t stream,
                               const Args& args) {
  void* address = const_cast<Args*>(&args);
  cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel), dim3(grid.num_blocks),
                              dim3(grid.threads_per_block), &address, grid.shared_bytes, stream);
  return cudaGetLastError();
}

}  // namespace serrate
