// Crosses two ragged columns of ids: each row gets a hash of every pair of its distinct ids.
//
//   x [5, 1, 5], y [2]  ->  [murmur(1, 2), murmur(5, 2)]
//
// In the first kernel a warp owns a row, and leaves each side's distinct ids in ascending order. Up
// to 32 are ranked in registers, and more are sorted. The second kernel fills equal tiles of the
// output. Latency limits the first, and memory the second.

#include "common/number.cuh"
#include "common/segment_map.cuh"
#include "features/murmur.cuh"

namespace serrate::features {

struct CrossSide {  // [rust]
  Indices ids;
  Indices offsets;
  const char* weights;
  int64_t weight_stride;  // The stride is in bytes.
  void* distinct;         // An Entry for each id. A row's distinct ids begin at its offset.
};

struct CrossArgs {  // [rust]
  CrossSide sides[2];
  int64_t num_rows;
  int64_t* y_counts;  // Each row's number of distinct ids in the second side, and its pairs.
  int64_t* pair_counts;
  Number weight_dtype;
};

struct PairsArgs {  // [rust]
  CrossArgs cross;
  Indices offsets;  // The prefix sums of the pairs.
  int64_t num_pairs;
  uint64_t* ids;
  void* weights;
};

namespace {

constexpr int kWarps = 4;
constexpr int kMaxInShared = 256;
constexpr int kPairsPerThread = 4;
constexpr int kPairsPerTile = kPairsPerThread * kMapThreads;

struct alignas(16) Entry {
  int64_t id;
  union {
    int64_t position;  // It breaks the sort's ties.
    double weight;     // A product of narrower weights is exact, and so is rounded once.
  };

  __device__ bool operator<(const Entry& other) const {
    return id < other.id || (id == other.id && position < other.position);
  }
};

__device__ int lane() { return threadIdx.x % kWarpSize; }

__device__ Entry weighted(const CrossSide& side, Number dtype, Entry entry) {
  // Where bad offsets make rows overlap, another warp may have put anything here.
  const char* address =
      side.weights + clamp(entry.position, side.ids.size - 1) * side.weight_stride;
  entry.weight =
      with_number(dtype, [&](auto like) { return convert<double>(load<decltype(like)>(address)); });
  return entry;
}

// A bitonic sort whose every step puts the smaller entry first, so that it takes any count.
__device__ void sort_as_warp(Entry* entries, int64_t count) {
  for (int64_t size = 2; size / 2 < count; size *= 2) {
    for (int64_t distance = size / 2; distance > 0; distance /= 2) {
      __syncwarp();
      for (int64_t pair = lane();; pair += kWarpSize) {
        const int64_t low = 2 * pair - (pair & (distance - 1));
        const int64_t high = low ^ (2 * distance == size ? size - 1 : distance);
        if (low >= count) break;
        if (high >= count) continue;
        const Entry left = entries[low], right = entries[high];
        if (right < left) entries[low] = right, entries[high] = left;
      }
    }
  }
  __syncwarp();
}

// Both of these return the number of distinct ids. The whole warp calls them.
__device__ int64_t keep_few(const CrossSide& side, Number dtype, int64_t first, int count) {
  Entry entry = {0, first + lane()};
  if (lane() < count) entry.id = side.ids[entry.position], entry = weighted(side, dtype, entry);
  const bool is_first = lane() == __ffs(__match_any_sync(kWholeWarp, entry.id)) - 1;
  const uint32_t firsts = __ballot_sync(kWholeWarp, is_first && lane() < count);
  int rank = 0;
  for (uint32_t rest = firsts; rest != 0; rest &= rest - 1) {
    rank += __shfl_sync(kWholeWarp, entry.id, __ffs(rest) - 1) < entry.id;
  }
  if (firsts >> lane() & 1) static_cast<Entry*>(side.distinct)[first + rank] = entry;
  return __popc(firsts);
}

__device__ int64_t keep_many(const CrossSide& side, Number dtype, int64_t first, int64_t count) {
  __shared__ Entry staged[kWarps][kMaxInShared];
  Entry* const distinct = static_cast<Entry*>(side.distinct) + first;
  Entry* const entries = count <= kMaxInShared ? staged[threadIdx.x / kWarpSize] : distinct;
  for (int64_t i = lane(); i < count; i += kWarpSize) entries[i] = {side.ids[first + i], first + i};
  sort_as_warp(entries, count);

  int64_t num_kept = 0, last_id = 0;
  for (int64_t i = lane(); i - lane() < count; i += kWarpSize) {
    const Entry entry = entries[min(i, count - 1)];
    const int64_t before = __shfl_up_sync(kWholeWarp, entry.id, 1);
    const bool is_first = i == 0 || (i < count && entry.id != (lane() ? before : last_id));
    const uint32_t firsts = __ballot_sync(kWholeWarp, is_first);
    const int64_t rank = num_kept + __popc(firsts & ((1u << lane()) - 1));
    __syncwarp();
    if (is_first) distinct[rank] = weighted(side, dtype, entry);
    num_kept += __popc(firsts), last_id = __shfl_sync(kWholeWarp, entry.id, kWarpSize - 1);
  }
  return num_kept;
}

__global__ __launch_bounds__(kWarps* kWarpSize) void distinct_kernel(
    const __grid_constant__ CrossArgs args) {
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= args.num_rows) return;
  int64_t num_pairs = 1, num_kept;
#pragma unroll 1
  for (const CrossSide& side : args.sides) {
    const int64_t first = clamp(side.offsets[row], side.ids.size);
    const int64_t count = max(clamp(side.offsets[row + 1], side.ids.size) - first, int64_t{0});
    num_kept = count <= kWarpSize ? keep_few(side, args.weight_dtype, first, count)
                                  : keep_many(side, args.weight_dtype, first, count);
    num_pairs *= num_kept;
  }
  if (lane() == 0) args.y_counts[row] = num_kept, args.pair_counts[row] = num_pairs;
}

__device__ Entry entry_at(const CrossSide& side, int64_t row, uint64_t rank) {
  const uint64_t index = clamp(side.offsets[row], side.ids.size) + rank;
  return load_or_zeros<Entry>(index < side.ids.size, static_cast<Entry*>(side.distinct) + index);
}

__global__ __launch_bounds__(kMapThreads) void pairs_kernel(
    const __grid_constant__ PairsArgs args) {
  const CrossArgs& cross = args.cross;
  const int64_t first = int64_t{blockIdx.x} * kPairsPerTile;
  const int64_t last = min(first + kPairsPerTile, args.num_pairs) - 1;
  const SegmentMap<kPairsPerThread> rows(first, args.offsets,
                                         segments_between(first, last, args.offsets));
  const auto pair_at = [&](int i) { return first + i * kMapThreads + threadIdx.x; };
  Entry xs[kPairsPerThread], ys[kPairsPerThread];
#pragma unroll
  for (int i = 0; i < kPairsPerThread; ++i) {
    const int64_t pair = min(pair_at(i), last), row = clamp(rows[pair - first], cross.num_rows - 1);
    const uint64_t position = pair - args.offsets[row], width = load<int64_t>(cross.y_counts + row);
    xs[i] = entry_at(cross.sides[0], row, position / width);
    ys[i] = entry_at(cross.sides[1], row, position % width);
  }
  with_number(cross.weight_dtype, [&](auto like) {
    using Weight = decltype(like);
#pragma unroll
    for (int i = 0; i < kPairsPerThread && pair_at(i) <= last; ++i) {
      store_streaming(args.ids + pair_at(i), Murmur::of_pair(xs[i].id, ys[i].id));
      store_streaming(static_cast<Weight*>(args.weights) + pair_at(i),
                      convert<Weight>(xs[i].weight * ys[i].weight));
    }
  });
}

}  // namespace

extern "C" cudaError_t serrate_find_distinct(const CrossArgs& args, cudaStream_t stream) {
  return launch(distinct_kernel, {ceil_div(args.num_rows, kWarps), kWarps * kWarpSize}, stream,
                args);
}

extern "C" cudaError_t serrate_write_pairs(const PairsArgs& args, cudaStream_t stream) {
  return launch(pairs_kernel, {ceil_div(args.num_pairs, kPairsPerTile), kMapThreads}, stream, args);
}

}  // namespace serrate::features
