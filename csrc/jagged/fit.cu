// Measures what a conversion needs to fit its data: the longest segment, or each dense row's length
// without the padding at its end.

#include "common/indices.cuh"
#include "common/warp.cuh"
#include "jagged/matrix.cuh"

namespace serrate::jagged {

struct LongestArgs {  // [rust]
  Indices offsets;
  int64_t num_children;
  int64_t* longest;  // It begins as zero.
};

// An element is padding if its bits under the mask are from `lowest` to `highest`. That covers an
// exact value, both zeros, and every NaN.
struct PaddingBits {  // [rust]
  uint64_t mask;      // [rust: u64]
  uint64_t lowest;    // [rust: u64]
  uint64_t highest;   // [rust: u64]

  __device__ bool matches(uint64_t bits) const {
    return (bits & mask) - lowest <= highest - lowest;
  }
};

struct TrimArgs {  // [rust]
  StridedMatrix dense;
  int64_t width;
  PaddingBits padding;
  uint32_t element_bytes;
  MutableIndices lengths;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void longest_kernel(const LongestArgs args) {
  const int64_t segment = min(thread_in_grid(), args.offsets.size - 2);
  const auto offset = [&](int64_t index) { return clamp(args.offsets[index], args.num_children); };
  const auto larger = [](int64_t left, int64_t right) { return max(left, right); };
  const int64_t longest = reduce_in_warp(offset(segment + 1) - offset(segment), larger);
  // Reading first spares nearly all warps the atomic.
  if (threadIdx.x % kWarpSize == 0 && longest > __ldcg(args.longest)) {
    atomicMax(reinterpret_cast<long long*>(args.longest), longest);
  }
}

// A warp goes through a row from its end.
template <class Element>
__global__ __launch_bounds__(kThreads) void trim_kernel(const TrimArgs args) {
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= args.lengths.size) return;
  const int lane = threadIdx.x % kWarpSize;
  int64_t length = 0;
  for (int64_t end = args.width; end > 0 && length == 0; end -= kWarpSize) {
    const int64_t column = end - 1 - lane;
    const bool is_kept =
        column >= 0 && !args.padding.matches(load<Element>(args.dense.at(row, column)));
    if (const uint32_t kept = __ballot_sync(kWholeWarp, is_kept)) length = end + 1 - __ffs(kept);
  }
  if (lane == 0) args.lengths.set(row, length);
}

}  // namespace

extern "C" cudaError_t serrate_longest(const LongestArgs& args, cudaStream_t stream) {
  return launch(longest_kernel, Grid::of_threads(args.offsets.size - 1, kThreads), stream, args);
}

extern "C" cudaError_t serrate_trim(const TrimArgs& args, cudaStream_t stream) {
  return with_width<sizeof(uint64_t)>(args.element_bytes, [&](auto bytes) {
    using Element = std::conditional_t<bytes == sizeof(uint64_t), uint64_t, Word<bytes>>;
    const Grid grid = Grid::of_threads(args.lengths.size * kWarpSize, kThreads);
    return launch(trim_kernel<Element>, grid, stream, args);
  });
}

}  // namespace serrate::jagged
