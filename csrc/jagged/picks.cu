// Makes the lists that describe a batch's entries: which row of a table each picks or adds to, with
// -1 for none, and its share of its segment's weight.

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

// Feature f has some segments, and gives each of them `length` rows of the output.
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

// The gradient gets the features' table from its caller, so that may hold anything too.
__device__ int64_t pick_of(const TileArgs& args, int64_t row) {
  const int64_t feature = SegmentRange::all(args.first_rows).find(row, args.first_rows);
  if (!is_real(feature, args.first_rows)) return -1;
  const int64_t length = max(args.lengths[feature + 1], int64_t{1});
  const uint64_t in_feature = uint64_t(row) - args.first_rows[feature];
  const int64_t segment = args.first_segments[feature] + in_feature / length;
  if (!is_real(segment, args.offsets)) return -1;
  const int64_t first = clamp(args.offsets[segment], args.indices.size);
  const int64_t count = clamp(clamp(args.offsets[segment + 1], args.indices.size) - first, length);
  const bool pads_left = args.pads_left && args.pads_left[feature];
  const uint64_t position = in_feature % length - (pads_left ? length - count : 0);
  return position < count ? args.indices[first + position] : -1;
}

__global__ __launch_bounds__(kThreads) void tile_kernel(const __grid_constant__ TileArgs args) {
  const int64_t row = thread_in_grid();
  if (row < args.picks.size) args.picks.set(row, pick_of(args, row));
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
  return launch(tile_kernel, Grid::of_threads(args.picks.size, kThreads), stream, args);
}

}  // namespace serrate::jagged
