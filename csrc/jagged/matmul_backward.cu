// The two gradients of `matmul.cuh`. Both divide their output among the threads and write all of
// it, with zeros where there is no row or no weight. Moving `values` limits their speed.

#include "jagged/by_position.cuh"
#include "jagged/matmul.cuh"

namespace serrate::jagged {

struct DotProductArgs {  // [rust]
  MatmulArgs matmul;
  Divisor stretches_per_row;  // The stretches in a row of the weights.
  int32_t stretch_length;     // [rust: u32]
  uint8_t log2_column_lanes;
  uint8_t log2_team_size;  // A team is at most a warp.
};

struct OuterProductArgs {  // [rust]
  MatmulArgs matmul;
  JaggedOutput output;
};

namespace {

// weights[b * H + h, l] = the dot product of sums[b * H + h] and head h of row l of segment b.
//
// A team of up to a warp owns a stretch of one row of weights. Its lanes lie side by side across
// the head, and behind each other down the segment.
template <class T, int N>
__global__ __launch_bounds__(kMatmulThreads) void dot_products_kernel(
    const __grid_constant__ DotProductArgs args) {
  using Unit = Vector<T, N>;
  const MatmulArgs& matmul = args.matmul;
  const int column_lanes = 1 << args.log2_column_lanes, team_size = 1 << args.log2_team_size;
  const int row_lanes = team_size >> args.log2_column_lanes, member = threadIdx.x & (team_size - 1);
  const int column_lane = member & (column_lanes - 1), row_lane = member >> args.log2_column_lanes;

  // The heads of a stretch are neighbours, since they read the same rows.
  const auto [task, head] = matmul.num_heads.divide(thread_in_grid() >> args.log2_team_size);
  const auto [segment, stretch] = args.stretches_per_row.divide(task);
  const bool has_work = segment < matmul.num_segments();
  const RowRange rows = has_work ? matmul.rows_of(segment) : RowRange{};
  const int64_t sums_row = segment * matmul.num_heads.value + head;
  const int stretch_length = args.stretch_length;
  const int64_t first = stretch * stretch_length;
  const int num_rows = clamp(rows.count - first, stretch_length);
  const int num_weights = has_work ? clamp(matmul.max_length.value - first, stretch_length) : 0;

  T* weights = static_cast<T*>(matmul.output) + sums_row * matmul.max_length.value + first;
  for (int i = num_rows + member; i < num_weights; i += team_size) weights[i] = T{};

  const uint32_t num_units = matmul.units_per_head.value;
  const char* values = matmul.values.at(rows.first + first + row_lane, head * num_units);
  const int64_t step = row_lanes * matmul.values.row_stride;
  for (int row = row_lane; __any_sync(kWholeWarp, row < num_rows);
       row += kRowsInFlight * row_lanes, values += kRowsInFlight * step) {
    Wide<T> dots[kRowsInFlight] = {};
    for (uint32_t unit = column_lane; unit < num_units && row < num_rows; unit += column_lanes) {
      const auto sums = load<Unit>(matmul.sums.at(sums_row, unit));
      Unit terms[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        terms[i] = load_or_zeros<Unit>(row + i * row_lanes < num_rows,
                                       values + i * step + unit * matmul.values.column_stride);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
        for (int k = 0; k < N; ++k) dots[i] += widen(sums.at[k]) * widen(terms[i].at[k]);
      }
    }
    for (int distance = 1; distance < column_lanes; distance *= 2) {
#pragma unroll
      for (auto& dot : dots) dot += __shfl_xor_sync(kWholeWarp, dot, distance);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int position = row + i * row_lanes;
      if (column_lane == 0 && position < num_rows) weights[position] = static_cast<T>(dots[i]);
    }
  }
}

// values[offsets[b] + l, h * D + d] = weights[b * H + h, l] * sums[b * H + h, d].
template <class T, int N>
struct OuterProduct {
  using Unit = Vector<T, N>;
  using Memo = NoMemo;
  static constexpr int kUnitsPerThread = 8;

  // A row's weight and sums for head 0. The weight is null for a row that has none.
  struct Row {
    const char* weight;
    const char* sums;
  };

  struct Run {
    Row first;
    int64_t weight_stride;
    uint32_t num_weighted;

    __device__ Row operator[](uint32_t row) const {
      return {row < num_weighted ? first.weight + row * weight_stride : nullptr, first.sums};
    }
  };

  struct Factors {
    Unit sums;
    T weight;
  };

  MatmulArgs matmul;

  __device__ Run describe(int64_t segment, uint64_t position) const {
    if (!is_real(segment, matmul.offsets)) return {};
    const int64_t row = segment * matmul.num_heads.value;
    return {{matmul.weights.at(row, position), matmul.sums.at(row, 0)},
            matmul.weights.column_stride,
            rows_before(matmul.max_length.value, position)};
  }

  __device__ Factors start(const Row& row, uint32_t column) const {
    const auto [head, unit] = matmul.units_per_head.divide_narrow(column);
    const char* sums = row.sums + head * matmul.sums.row_stride + unit * matmul.sums.column_stride;
    return {load_or_zeros<Unit>(row.weight, sums),
            load_or_zeros<T>(row.weight, row.weight + head * matmul.weights.row_stride)};
  }

  __device__ Unit finish(const Factors& factors, const Row&, uint32_t, Memo) const {
    Unit products;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      products.at[i] = static_cast<T>(widen(factors.weight) * widen(factors.sums.at[i]));
    }
    return products;
  }
};

}  // namespace

extern "C" cudaError_t serrate_dot_products(const DotProductArgs& args, cudaStream_t stream) {
  const MatmulArgs& matmul = args.matmul;
  const int64_t num_teams =
      matmul.num_segments() * matmul.num_heads.value * args.stretches_per_row.value;
  const Grid grid = Grid::of_threads(num_teams << args.log2_team_size, kMatmulThreads);
  return with_vector(matmul.vector_type, [&](auto element, auto width) {
    return launch(dot_products_kernel<decltype(element), width>, grid, stream, args);
  });
}

extern "C" cudaError_t serrate_outer_products(const OuterProductArgs& args, cudaStream_t stream) {
  return with_vector(args.matmul.vector_type, [&](auto element, auto width) {
    const OuterProduct<decltype(element), width> rule = {args.matmul};
    return launch_by_position(args.output, rule, stream);
  });
}

}  // namespace serrate::jagged
