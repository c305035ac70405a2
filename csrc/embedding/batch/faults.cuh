// Repairs and counts a module's bad offsets, without changing the caller's tensors.
//
// Offsets are clamped to the ids. The last bag takes in any ids after it, unless those begin with
// -1: then they are the unused end of a buffer.
#pragma once

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/batch/rows.cuh"

namespace serrate::embedding {

__device__ inline int64_t end_of_bags(const Indices& ids, const Indices& offsets) {
  const int64_t end = clamp(offsets[offsets.size - 1], ids.size);
  return end < ids.size && offsets.size > 1 && ids[end] != kPadding ? ids.size : end;
}

__device__ inline int64_t repaired_offset(const Indices& ids, const Indices& offsets, int64_t bag) {
  return bag == offsets.size - 1 ? end_of_bags(ids, offsets) : clamp(offsets[bag], ids.size);
}

struct FaultCounter {         // [rust: Default]
  unsigned long long* count;  // It is zero at the launch, or null if faults are not counted.
  // Unless it is null, the first fault sets this word in the host's memory to its feature plus 1.
  int64_t* flag;

  __device__ void report(uint32_t num_faults, uint32_t feature) const {
    if (num_faults > 0 && atomicAdd(count, num_faults) == 0 && flag) *flag = feature + 1;
  }

  // Checks the last offset, and the ids after it. The whole grid calls this.
  __device__ void check_the_end(const Indices& ids, const Indices& offsets,
                                uint32_t last_feature) const {
    const int64_t stated = offsets[offsets.size - 1];
    if (stated == ids.size) return;
    const int64_t end = end_of_bags(ids, offsets), num_threads = int64_t{gridDim.x} * blockDim.x;
    uint32_t num_faults = thread_in_grid() == 0 && stated != end;
#pragma unroll 1
    for (int64_t position = end + thread_in_grid(); position < ids.size; position += num_threads) {
      num_faults += ids[position] != kPadding;
    }
    report(num_faults, last_feature);
  }
};

}  // namespace serrate::embedding
