// What every launcher needs. A launcher takes one struct of arguments and a stream, queues its
// kernels and returns their status. It neither allocates nor waits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace serrate {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

__host__ __device__ constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), int64_t num_blocks, int threads_per_block,
                   cudaStream_t stream, const Parameters&... arguments) {
  if (num_blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  // What <<<>>> does, less its copies of the arguments and 0.2 us.
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(num_blocks), dim3(threads_per_block),
                   addresses, 0, stream);
  return cudaGetLastError();
}

}  // namespace serrate
