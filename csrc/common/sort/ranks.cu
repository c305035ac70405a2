// Sorts a short list of pairs in one launch: a key's place is the number of keys before it.
//
// A block ranks 32 keys, one in each lane, and its warps share out the *spans* of the list. The
// comparisons grow with the square of the size, unless the keys come table by table. Then most
// spans lie outside the range of the block's keys, and are only counted.

#include "common/access.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"

namespace serrate {

constexpr int kMaxRankedKeys = 1 << 14;  // [rust]

struct RankSortArgs {    // [rust]
  const uint32_t* keys;  // They are below 2^31, and aligned to 16 bytes.
  const void* values;
  uint32_t* sorted_keys;
  void* sorted_values;
  uint32_t size;
  bool has_wide_values;
};

namespace {

using Four = Vector<uint32_t, 4>;

constexpr int kWarps = 16;
constexpr int kSpanSize = 4 * kWarpSize;
constexpr int kSpansInFlight = 8;
static_assert(kMaxRankedKeys / kSpanSize / kWarps <= 32, "a word has a bit for each span");

__device__ uint32_t span_of(uint32_t turn) { return turn * kWarps + threadIdx.x / kWarpSize; }

// Counts the keys below `low` in those of this warp's spans that have none from `low` to `high`.
// It sets a bit of `close_turns` for each of the others.
__device__ uint32_t count_distant(const RankSortArgs& args, uint32_t low, uint32_t high,
                                  uint32_t& close_turns) {
  const uint32_t num_spans = args.size / kSpanSize;
  const uint32_t* keys = args.keys + threadIdx.x % kWarpSize * 4;
  uint32_t count = 0;
#pragma unroll 1
  for (uint32_t first = 0; span_of(first) < num_spans; first += kSpansInFlight) {
    Four spans[kSpansInFlight];
#pragma unroll
    for (int i = 0; i < kSpansInFlight; ++i) {
      spans[i] = load<Four>(keys + min(span_of(first + i), num_spans - 1) * kSpanSize);
    }
    finish_issuing_loads();
#pragma unroll
    for (int i = 0; i < kSpansInFlight && span_of(first + i) < num_spans; ++i) {
      uint32_t num_below = 0;
      bool is_close = false;
#pragma unroll
      for (const uint32_t key : spans[i].at) {
        num_below += key < low, is_close |= key - low <= high - low;
      }
      if (__any_sync(kWholeWarp, is_close)) {
        close_turns |= 1 << (first + i);
      } else {
        count += num_below;
      }
    }
  }
  return sum_in_warp(count);
}

__device__ uint32_t count_below(const uint32_t* span, uint32_t limit) {
  uint32_t count = 0;
#pragma unroll 8
  for (int first = 0; first < kSpanSize; first += 4) {
#pragma unroll
    for (const uint32_t key : load<Four>(span + first).at) count += (key - limit) >> 31;
  }
  return count;
}

template <class Value>
__global__ __launch_bounds__(kWarps* kWarpSize) void rank_kernel(
    const __grid_constant__ RankSortArgs args) {
  __shared__ uint32_t counts[kWarps][kWarpSize];
  const uint32_t lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const uint32_t position = min(blockIdx.x * kWarpSize + lane, args.size - 1);
  const uint32_t own = __ldg(args.keys + position), own_span = position / kSpanSize;
  const Value value = __ldg(static_cast<const Value*>(args.values) + position);

  uint32_t close_turns = 0;
  uint32_t count = count_distant(args, ~max_in_warp(~own), max_in_warp(own), close_turns);
  for (; close_turns; close_turns &= close_turns - 1) {
    // An equal key counts if it comes earlier, which keeps the sort stable.
    const uint32_t span = span_of(__ffs(close_turns) - 1);
    if (span != own_span) {
      count += count_below(args.keys + span * kSpanSize, own + (span < own_span));
    }
  }

  // That leaves the block's own span, and an incomplete one at the end.
  const auto count_each = [&](uint32_t span) {
    const uint32_t end = min((span + 1) * kSpanSize, args.size);
#pragma unroll 4
    for (uint32_t other = span * kSpanSize + warp; other < end; other += kWarps) {
      count += __ldg(args.keys + other) < own + (other < position);
    }
  };
  count_each(own_span);
  if (own_span != args.size / kSpanSize) count_each(args.size / kSpanSize);

  counts[warp][lane] = count;
  __syncthreads();
  if (warp > 0 || blockIdx.x * kWarpSize + lane >= args.size) return;
#pragma unroll
  for (int other = 1; other < kWarps; ++other) count += counts[other][lane];
  args.sorted_keys[count] = own;
  static_cast<Value*>(args.sorted_values)[count] = value;
}

}  // namespace

extern "C" cudaError_t serrate_rank_sort(const RankSortArgs& args, cudaStream_t stream) {
  const auto kernel = args.has_wide_values ? rank_kernel<uint64_t> : rank_kernel<uint32_t>;
  return launch(kernel, {ceil_div(args.size, kWarpSize), kWarps * kWarpSize}, stream, args);
}

}  // namespace serrate
