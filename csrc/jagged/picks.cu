// Makes the lists that describe a batch's entries: which row of a table each picks or adds to, with
// -1 for none, and its share of its segment's weight.

#include "common/segment_map.cuh"
#include "jagged/by_position.cuh"

namespace serrate::jagged {

struct SegmentIdsArgs {  // [rust]
  JaggedOutput output;
  bool is_int64;
};

struct TargetsArgs {  // [rust]
  Indices ids;
  uint64_t num_rows;
  MutableIndices keys;  // The ids, with `num_rows` for one out of range, so that it sorts last.
};

struct SharesArgs {  // [rust]
  const void* weights;
  const void* sums;
  uint64_t num_sums;
  Indices ids;
  void* shares;
  bool is_float64;
};

// There is at least one feature. Each has some segments, and gives each of them `length` rows of
// the output.
struct TileArgs {  // [rust]
  Indices first_segments;
  Indices first_rows;
  Indices lengths;  // Feature f's is entry f + 1.
  const bool* pads_left;
  Indices indices;
  Indices offsets;
  MutableIndices picks;
};

namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;

template <class Id>
struct SegmentId {
  using Unit = Id;
  using Row = Id;
  using Memo = NoMemo;
  static constexpr int kUnitsPerThread = 8;

  struct Run {
    Id segment;

    __device__ Row operator[](uint32_t) const { return segment; }
  };

  Indices offsets;

  __device__ Run describe(int64_t segment, uint64_t) const {
    return {Id(is_real(segment, offsets) ? segment : -1)};
  }
  __device__ static Unit start(Row row, uint32_t) { return row; }
  __device__ static Unit finish(Unit unit, Row, uint32_t, Memo) { return unit; }
};

__global__ __launch_bounds__(kThreads) void targets_kernel(const TargetsArgs args) {
  const int64_t i = thread_in_grid();
  if (i < args.ids.size) args.keys.set(i, min(uint64_t(args.ids[i]), args.num_rows));
}

template <class T>
__global__ __launch_bounds__(kThreads) void shares_kernel(const SharesArgs args) {
  const int64_t i = thread_in_grid();
  if (i >= args.ids.size) return;
  const uint64_t id = args.ids[i];
  const T sum = load_or_zeros<T>(id < args.num_sums, static_cast<const T*>(args.sums) + id);
  static_cast<T*>(args.shares)[i] = sum == 0 ? 0 : static_cast<const T*>(args.weights)[i] / sum;
}

// Returns a row's entry, or -1. The gradient gets the features' table from its caller, so that may
// hold anything too. There is no branch, so that a thread's loads overlap.
__device__ int64_t entry_of(const TileArgs& args, int64_t row, int64_t found) {
  const int64_t feature = clamp(found, args.first_rows.size - 2);
  const int64_t length = max(args.lengths[feature + 1], int64_t{1});
  const uint64_t in_feature = uint64_t(row) - args.first_rows[feature];
  const int64_t segment = args.first_segments[feature] + in_feature / length;
  const auto offset = [&](uint64_t index) {
    return clamp(args.offsets[min(index, uint64_t(args.offsets.size - 1))], args.indices.size);
  };
  const int64_t first = offset(segment), count = clamp(offset(segment + 1ul) - first, length);
  const bool pads_left = args.pads_left && args.pads_left[feature];
  const uint64_t position = in_feature % length - (pads_left ? length - count : 0);
  return found == feature && position < count ? first + int64_t(position) : -1;
}

__global__ __launch_bounds__(kThreads) void tile_kernel(const __grid_constant__ TileArgs args) {
  const int64_t first = int64_t{blockIdx.x} * kRowsPerThread * kThreads;
  const int64_t last = min(first + kRowsPerThread * kThreads, args.picks.size) - 1;
  const SegmentRange features = segments_between(first, last, args.first_rows);
  const auto row_at = [&](int i) { return first + i * kThreads + threadIdx.x; };
  int64_t picks[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    picks[i] = entry_of(args, row_at(i), features.find(row_at(i), args.first_rows));
  }
#pragma unroll
  for (int64_t& pick : picks) pick = pick < 0 ? -1 : args.indices[pick];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (row_at(i) <= last) args.picks.set(row_at(i), picks[i]);
  }
}

}  // namespace

extern "C" cudaError_t serrate_segment_ids(const SegmentIdsArgs& args, cudaStream_t stream) {
  const JaggedOutput& output = args.output;
  return args.is_int64 ? launch_by_position(output, SegmentId<int64_t>{output.offsets}, stream)
                       : launch_by_position(output, SegmentId<int32_t>{output.offsets}, stream);
}

extern "C" cudaError_t serrate_target_keys(const TargetsArgs& args, cudaStream_t stream) {
  return launch(targets_kernel, Grid::of_threads(args.ids.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_shares(const SharesArgs& args, cudaStream_t stream) {
  const auto kernel = args.is_float64 ? shares_kernel<double> : shares_kernel<float>;
  return launch(kernel, Grid::of_threads(args.ids.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_tile_picks(const TileArgs& args, cudaStream_t stream) {
  const Grid grid = {ceil_div(args.picks.size, kRowsPerThread * kThreads), kThreads};
  return launch(tile_kernel, grid, stream, args);
}

}  // namespace serrate::jagged
