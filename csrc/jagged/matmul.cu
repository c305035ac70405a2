// The forward pass of `matmul.cuh`: a weighted sum of each segment's rows.
//
// A *team* of threads adds up one *stretch* of consecutive rows, for one tile of columns. Its lanes
// lie side by side across the tile, and behind each other down the rows. Rust sizes the team to the
// mean segment, from one thread to the whole block.
//
// No team gets more than one *window* of rows, so a long segment has many teams. Windows lie on a
// fixed grid over `values`, and there is a team for each segment and one for each window:
//
//   windows    |       0       |       1       |       2       |
//   segments   |a a a|b b b b b b b b b b b b b b b|c c c c c|
//   teams      |  a  |    b    |   window 1    | 2 |    c    |
//
// The teams of a long segment leave partial sums, which a second kernel adds up. Reading `values`
// limits the speed.

#include "jagged/matmul.cuh"
#include "jagged/segments.cuh"

namespace serrate::jagged {

struct WeightedSumArgs {  // [rust]
  MatmulArgs matmul;
  Divisor num_column_tiles;
  int64_t num_windows;  // This is 0 if no segment can be longer than a window.
  // Two rows of Wide sums per window: for the long segment that runs into it, and for the one that
  // begins in it.
  void* partial_sums;
  // If this is not 0, heads have this many elements and no alignment. A unit is then still 16
  // bytes, or less at the end of a head, and the columns of `values` are elements.
  uint32_t ragged_head_width;
  uint8_t log2_column_lanes;  // These lanes are at most a warp.
  uint8_t log2_team_size;     // A team is at most a block.
  uint8_t log2_window_rows;

  __device__ int64_t window_rows() const { return int64_t{1} << log2_window_rows; }
  __device__ int64_t window_of(int64_t row) const { return row >> log2_window_rows; }
};

namespace {

// The columns that one thread sums.
template <class T, int N, bool kIsRagged>
struct Unit {
  using Element = T;
  using Elements = Vector<T, N>;
  using Total = Sums<T, N>;

  uint32_t head;
  uint32_t column;  // The first column in `values`.
  uint32_t size = N;

  __device__ Unit(const WeightedSumArgs& args, uint32_t index) : column(index) {
    const auto [quotient, in_head] = args.matmul.units_per_head.divide_narrow(index);
    head = quotient;
    if constexpr (kIsRagged) {
      column = head * args.ragged_head_width + in_head * N;
      size = args.ragged_head_width - in_head * N;
    }
  }

  __device__ Elements load(bool is_wanted, const char* address) const {
    if constexpr (kIsRagged) {
      Elements elements;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        elements.at[i] = load_or_zeros<T>(is_wanted && i < size, address + i * sizeof(T));
      }
      return elements;
    } else {
      return load_or_zeros<Elements>(is_wanted, address);
    }
  }

  __device__ void store(const WeightedSumArgs& args, int64_t segment, const Total& total) const {
    const MatmulArgs& matmul = args.matmul;
    const Elements elements = total.rounded();
    if constexpr (kIsRagged) {
      const int64_t first = segment * matmul.num_heads.value * args.ragged_head_width + column;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < size) static_cast<T*>(matmul.output)[first + i] = elements.at[i];
      }
    } else {
      static_cast<Elements*>(matmul.output)[segment * matmul.units_per_row + column] = elements;
    }
  }
};

struct Stretch {
  static constexpr int64_t kWhole = -1;

  int64_t segment;
  int64_t first_position;
  RowRange rows;
  int64_t partial_row;  // Its row of partial sums, or kWhole if it is all of its segment.
};

__device__ Stretch stretch_of_segment(const WeightedSumArgs& args, int64_t segment) {
  const RowRange rows = args.matmul.rows_of(segment);
  if (rows.count <= args.window_rows()) return {segment, 0, rows, Stretch::kWhole};
  const int64_t window = args.window_of(rows.first);
  const int64_t count = (window + 1) * args.window_rows() - rows.first;
  return {segment, 0, {rows.first, count}, 2 * window + 1};
}

// Even a window without a long segment has its sum written, which bad offsets may read.
__device__ Stretch stretch_of_window(const WeightedSumArgs& args, int64_t window) {
  const Indices& offsets = args.matmul.offsets;
  const int64_t first = window * args.window_rows();
  const int64_t segment = SegmentRange::all(offsets).find(first, offsets);
  const Stretch nothing = {0, 0, {}, 2 * window};
  if (!is_real(segment, offsets)) return nothing;
  const RowRange rows = args.matmul.rows_of(segment);
  const int64_t position = first - rows.first;
  if (rows.count <= args.window_rows() || position <= 0) return nothing;
  return {segment, position, {first, clamp(rows.count - position, args.window_rows())}, 2 * window};
}

// Adds one thread's part of a stretch: one unit of every `step`-th row from `lane` on.
template <class Unit>
__device__ auto add_rows(const MatmulArgs& matmul, const Stretch& stretch, const Unit& unit,
                         int lane, int step) {
  using T = typename Unit::Element;
  const char* weight = matmul.weights.at(stretch.segment * matmul.num_heads.value + unit.head,
                                         stretch.first_position + lane);
  const char* value = matmul.values.at(stretch.rows.first + lane, unit.column);
  const int64_t weight_step = step * matmul.weights.column_stride;
  const int64_t value_step = step * matmul.values.row_stride;

  typename Unit::Total total;
  for (int left = stretch.rows.count - lane; left > 0; left -= kRowsInFlight * step) {
    T weights[kRowsInFlight];
    typename Unit::Elements values[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i, weight += weight_step, value += value_step) {
      values[i] = unit.load(i * step < left, value);
      weights[i] = load_or_zeros<T>(i * step < left, weight);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) total.add(values[i], widen(weights[i]));
  }
  return total;
}

// Leaves each column's total with the team's first lane for it. The whole block calls this.
template <class W, int N>
__device__ void add_across_team(Vector<W, N>& sums, int column_lanes, int team_size) {
  for (int distance = column_lanes; distance < min(team_size, kWarpSize); distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums.at[i] += __shfl_xor_sync(kWholeWarp, sums.at[i], distance);
  }
  if (team_size <= kWarpSize) return;

  __shared__ W of_thread[N][kMatmulThreads];
#pragma unroll
  for (int i = 0; i < N; ++i) of_thread[i][threadIdx.x] = sums.at[i];
  __syncthreads();
  if ((threadIdx.x & (team_size - 1)) >= column_lanes) return;
  for (int other = kWarpSize; other < team_size; other += kWarpSize) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums.at[i] += of_thread[i][threadIdx.x + other];
  }
}

template <class Unit>
__global__ __launch_bounds__(kMatmulThreads) void weighted_sum_kernel(
    const __grid_constant__ WeightedSumArgs args) {
  const MatmulArgs& matmul = args.matmul;
  const int column_lanes = 1 << args.log2_column_lanes, team_size = 1 << args.log2_team_size;
  const int row_lane = (threadIdx.x & (team_size - 1)) >> args.log2_column_lanes;
  const auto [task, tile] = args.num_column_tiles.divide(thread_in_grid() >> args.log2_team_size);
  const uint32_t index = tile * column_lanes + (threadIdx.x & (column_lanes - 1));
  const int64_t window = task - matmul.num_segments();
  const bool has_work = index < matmul.units_per_row && window < args.num_windows;

  Stretch stretch = {};
  if (has_work) {
    stretch = window < 0 ? stretch_of_segment(args, task) : stretch_of_window(args, window);
  }
  const Unit unit(args, index);
  auto total = add_rows(matmul, stretch, unit, row_lane, team_size >> args.log2_column_lanes);
  add_across_team(total.sums, column_lanes, team_size);

  if (!has_work || row_lane > 0) return;
  if (stretch.partial_row == Stretch::kWhole) return unit.store(args, task, total);
  auto* partial_sums = static_cast<typename Unit::Total*>(args.partial_sums);
  partial_sums[stretch.partial_row * matmul.units_per_row + index] = total;
}

// A thread owns one unit of the output, and has nothing to do unless its segment is long.
template <class Unit>
__global__ __launch_bounds__(kMatmulThreads) void add_partial_sums_kernel(
    const __grid_constant__ WeightedSumArgs args) {
  const MatmulArgs& matmul = args.matmul;
  const auto [sums_row, in_head] = matmul.units_per_head.divide(thread_in_grid());
  const auto [segment, head] = matmul.num_heads.divide(sums_row);
  if (segment >= matmul.num_segments()) return;
  const RowRange rows = matmul.rows_of(segment);
  if (rows.count <= args.window_rows()) return;

  const uint32_t index = head * matmul.units_per_head.value + in_head;
  const auto* partial_sums = static_cast<const typename Unit::Total*>(args.partial_sums) + index;
  const int64_t first = args.window_of(rows.first);
  const int64_t last = args.window_of(rows.first + rows.count - 1);
  auto total = partial_sums[(2 * first + 1) * matmul.units_per_row];
#pragma unroll 8
  for (int64_t window = first + 1; window <= last; ++window) {
    total.add(partial_sums[2 * window * matmul.units_per_row]);
  }
  Unit(args, index).store(args, segment, total);
}

template <class Unit>
cudaError_t launch_weighted_sum(const WeightedSumArgs& args, cudaStream_t stream) {
  const int64_t num_segments = args.matmul.num_segments();
  const int64_t num_teams = (num_segments + args.num_windows) * args.num_column_tiles.value;
  const Grid teams = Grid::of_threads(num_teams << args.log2_team_size, kMatmulThreads);
  const cudaError_t status = launch(weighted_sum_kernel<Unit>, teams, stream, args);
  if (status != cudaSuccess || args.num_windows == 0) return status;
  const Grid units = Grid::of_threads(num_segments * args.matmul.units_per_row, kMatmulThreads);
  return launch(add_partial_sums_kernel<Unit>, units, stream, args);
}

}  // namespace

extern "C" cudaError_t serrate_weighted_sum(const WeightedSumArgs& args, cudaStream_t stream) {
  return with_vector(args.matmul.vector_type, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int kWidth = decltype(width)::value, kWidest = kMaxAccessBytes / sizeof(T);
    return args.ragged_head_width ? launch_weighted_sum<Unit<T, kWidest, true>>(args, stream)
                                  : launch_weighted_sum<Unit<T, kWidth, false>>(args, stream);
  });
}

}  // namespace serrate::jagged
