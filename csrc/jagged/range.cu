// Writes each element's position in its segment: starts [1, 3, 3] and a size of 6 give
// [0, 0, 1, 0, 1, 2].
//
// There is nothing to read but the starts, so a search before the first store would be most of the
// time. Instead a warp takes a *group* of consecutive segments, holds their starts in its lanes,
// and writes their elements. If a group has more elements than a *window*, its warp stops at the
// next multiple of the window. An extra warp for each window looks for such a group, and in an even
// batch gives up at once.

#include <algorithm>

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::jagged {

struct RangeArgs {  // [rust]
  Indices starts;   // There is at least one.
  void* output;     // It has the dtype of `starts`.
  int64_t size;
  int32_t group_size;  // A power of two, up to a warp.
};

namespace {

constexpr int kThreads = 128;
constexpr int64_t kWindow = 2048;
constexpr int kItemsAtOnce = 4;  // A lane overlaps the shuffles of this many items.

struct Groups {
  RangeArgs args;
  int64_t count;

  // The first group also has the elements before the first start.
  __device__ int64_t begin(int64_t group) const {
    const int64_t start = clamp(args.starts[min(group, count - 1) * args.group_size], args.size);
    return group == 0 ? 0 : group < count ? start : args.size;
  }

  // Lanes past the group's end repeat its last start. There is no branch, so the loads overlap.
  __device__ int64_t start_in_lane(int64_t group) const {
    const int member = min(static_cast<int>(threadIdx.x % kWarpSize), args.group_size - 1);
    return args.starts[min(group * args.group_size + member, args.starts.size - 1)];
  }

  // The group that holds `item`, or -1 as soon as it is clear that the group is not long.
  __device__ int64_t find_long(int64_t item) const {
    int64_t low = 0, low_begin = 0;
    for (int64_t left = count;;) {
      const int64_t step = (left + kWarpSize - 1) / kWarpSize;
      const int64_t probe = begin(low + min((threadIdx.x % kWarpSize + 1) * step, left));
      const int passed = __ffs(__ballot_sync(kWholeWarp, probe > item)) - 1;
      if (passed > 0) low_begin = __shfl_sync(kWholeWarp, probe, passed - 1);
      if (__shfl_sync(kWholeWarp, probe, passed) - low_begin <= kWindow) return -1;
      low += passed * step;
      left = min(step, left - passed * step);
      if (left == 1) return low;
    }
  }

  __device__ bool decrease_before(int64_t group) const {
    for (int64_t other = group - 1 - threadIdx.x % kWarpSize;; other -= kWarpSize) {
      if (__any_sync(kWholeWarp, other >= 0 && begin(other) > begin(other + 1))) return true;
      if (__any_sync(kWholeWarp, other <= 0)) return false;
    }
  }
};

// Writes at most a window of elements, from the starts that the lanes hold.
template <class T>
__device__ void write_positions(const Groups& groups, int64_t start, int64_t begin, int64_t end) {
  const int own_first = start < begin ? 0 : min(start - begin, kWindow);
  // The position that item 0 would have in this lane's segment.
  const T own_position = static_cast<uint64_t>(begin) - start;
  const int first_item = __shfl_sync(kWholeWarp, own_first, 0);
  T* output = static_cast<T*>(groups.args.output) + begin;
  const int count = end - begin, lane = threadIdx.x % kWarpSize;

  for (int first = 0; first < count; first += kItemsAtOnce * kWarpSize) {
    const auto item = [&](int i) { return first + i * kWarpSize + lane; };
    int owners[kItemsAtOnce] = {};
    for (int step = groups.args.group_size / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kItemsAtOnce; ++i) {
        if (__shfl_sync(kWholeWarp, own_first, owners[i] + step) <= item(i)) owners[i] += step;
      }
    }
#pragma unroll
    for (int i = 0; i < kItemsAtOnce; ++i) {
      const T position = __shfl_sync(kWholeWarp, own_position, owners[i]) + item(i);
      if (item(i) < count) output[item(i)] = item(i) < first_item ? 0 : position;
    }
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void range_kernel(const __grid_constant__ Groups groups) {
  const int64_t warp = thread_in_grid() / kWarpSize, size = groups.args.size;
  if (warp >= groups.count) {
    const int64_t first = (warp - groups.count + 1) * kWindow;
    const int64_t group = first < size ? groups.find_long(first) : -1;
    if (group < 0) return;
    const int64_t start = groups.start_in_lane(group);
    return write_positions<T>(groups, start, first, min(groups.begin(group + 1), first + kWindow));
  }

  const int64_t start = groups.start_in_lane(warp);
  const int64_t begin = groups.begin(warp), end = groups.begin(warp + 1);
  if (begin <= end) {
    const int64_t stop = end - begin <= kWindow ? end : (begin / kWindow + 1) * kWindow;
    write_positions<T>(groups, start, begin, stop);
  } else if (!groups.decrease_before(warp)) {
    // Starts that decrease can mislead the windows, and no element may stay unwritten.
    for (int64_t item = threadIdx.x % kWarpSize; item < size; item += kWarpSize) {
      static_cast<T*>(groups.args.output)[item] = 0;
    }
  }
}

}  // namespace

extern "C" cudaError_t serrate_offsets_range(const RangeArgs& args, cudaStream_t stream) {
  const Groups groups = {args, ceil_div(args.starts.size, args.group_size)};
  const int64_t num_warps = groups.count + (args.size - 1) / kWindow;
  const auto kernel = args.starts.is_int64 ? range_kernel<uint64_t> : range_kernel<uint32_t>;
  return launch(kernel, Grid::of_threads(num_warps * kWarpSize, kThreads), stream, groups);
}

}  // namespace serrate::jagged
