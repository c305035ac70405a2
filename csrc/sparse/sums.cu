// Sums each segment, be it a few weights in each of many bags, or all lengths of a feature.
//
// A *team* of lanes, sized for the mean segment, owns one segment. A segment that is too long for
// its team is deferred to the whole block. The arguments alone fix the order of additions, so the
// results repeat bit for bit.

#include <cub/block/block_reduce.cuh>

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "common/number.cuh"

namespace serrate::sparse {

struct SegmentSumsArgs {  // [rust]
  Indices offsets;  // There are at least two offsets. They count groups of `batch_size` values.
  int64_t batch_size;
  const void* values;
  int64_t stride;  // The stride counts elements.
  int64_t num_values;
  void* sums;
  Number dtype;
};

namespace {

constexpr int kThreads = 512;
constexpr int kInFlight = 8;
// This sets the order of additions, so it must not depend on the size of the GPU.
constexpr int kFewThreads = 1 << 16;
// A team keeps segments up to this length. Those come in runs from one feature, which the block
// would have to sum one after the other.
constexpr int kMaxTeamLength = 1024;

struct Span {
  int64_t begin;
  int64_t end;
};

struct Teams {
  int32_t size;        // The size is a power of two up to a warp, or a whole block.
  int64_t last_group;  // Any larger offset lies past the values.

  __device__ Span span_of(int64_t segment, const SegmentSumsArgs& args) const {
    const auto start = [&](int64_t i) {
      return min(clamp(args.offsets[i], last_group) * args.batch_size, args.num_values);
    };
    return segment < args.offsets.size - 1 ? Span{start(segment), start(segment + 1)} : Span{};
  }

  __device__ bool is_long(const Span& span) const {
    return size == kThreads || span.end - span.begin > kMaxTeamLength;
  }
};

template <class T>
__device__ Wide<T> partial_sum(const Span& span, int member, int size,
                               const SegmentSumsArgs& args) {
  Wide<T> sum = 0;
  for (int64_t first = span.begin + member; first < span.end; first += kInFlight * size) {
    T terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = first + i * size;
      terms[i] =
          load_or_zeros<T>(at < span.end, static_cast<const T*>(args.values) + at * args.stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum += widen(terms[i]);
  }
  return sum;
}

template <class T>
__global__ __launch_bounds__(kThreads) void sums_kernel(const SegmentSumsArgs args,
                                                        const Teams teams) {
  const int num_teams = kThreads / teams.size, member = threadIdx.x % teams.size;
  const int64_t first = int64_t{blockIdx.x} * num_teams, own = first + threadIdx.x / teams.size;
  T* const sums = static_cast<T*>(args.sums);

  const Span own_span = teams.span_of(own, args);
  const bool is_deferred = teams.is_long(own_span);
  if (teams.size < kThreads) {
    Wide<T> sum = partial_sum<T>(is_deferred ? Span{} : own_span, member, teams.size, args);
    for (int lanes = teams.size / 2; lanes > 0; lanes /= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
    }
    if (member == 0 && !is_deferred && own < args.offsets.size - 1) sums[own] = static_cast<T>(sum);
  }

  using Reduce = cub::BlockReduce<Wide<T>, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ uint32_t leaders[kThreads / kWarpSize];
  const uint32_t bits = __ballot_sync(kWholeWarp, is_deferred && member == 0);
  if (threadIdx.x % kWarpSize == 0) leaders[threadIdx.x / kWarpSize] = bits;
  if (!__syncthreads_or(is_deferred)) return;
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    for (uint32_t lanes = leaders[warp]; lanes != 0; lanes &= lanes - 1) {
      const int64_t segment = first + (warp * kWarpSize + __ffs(lanes) - 1) / teams.size;
      const Span span = teams.span_of(segment, args);
      const Wide<T> sum = Reduce(storage).Sum(partial_sum<T>(span, threadIdx.x, kThreads, args));
      if (threadIdx.x == 0) sums[segment] = static_cast<T>(sum);
      __syncthreads();
    }
  }
}

}  // namespace

extern "C" cudaError_t serrate_segment_sums(const SegmentSumsArgs& args, cudaStream_t stream) {
  const int64_t num_segments = args.offsets.size - 1, mean = args.num_values / num_segments;
  int32_t size = 1;
  // Few segments get larger teams, since the longest one then sets the time.
  while (size < kWarpSize && (size * kInFlight / 2 < mean || size * num_segments < kFewThreads)) {
    size *= 2;
  }
  if (mean > kMaxTeamLength / 2) size = kThreads;
  const Teams teams = {size, args.batch_size ? args.num_values / args.batch_size + 1 : 0};
  return with_number(args.dtype, [&](auto element) {
    const Grid grid = Grid::of_threads(num_segments * size, kThreads);
    return launch(sums_kernel<decltype(element)>, grid, stream, args, teams);
  });
}

}  // namespace serrate::sparse
