// The gradient of each id's weight is the dot product of its row and its bag's gradient.
//
// The entries are in the ids' order. A warp owns 32 of them, and locates their rows, one per lane.
// Then teams of up to 32 lanes, sized to the widest of those, take four rows at a time. The rows'
// bytes limit the speed. Results repeat bit for bit.

#include "embedding/backward/gradient.cuh"
#include "embedding/batch/entries.cuh"
#include "embedding/cache/rows.cuh"
#include "embedding/tables/readers.cuh"
#include "embedding/tables/team.cuh"

namespace serrate::embedding {

struct WeightGradientsArgs {  // [rust]
  EntryList entries;
  OutputGradient gradient;
  EntryWeights weights;
  float* results;
  uint32_t vector_width;
  Format format;  // This is the tables' format.
};

namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

// An id's row, and the start of its bag's gradient.
struct Pair {
  const uint8_t* row;
  uint32_t vector;
  uint16_t dim;  // It is zero for an id without a row.
  Format format;
};

__device__ Pair pair_at(const WeightGradientsArgs& args, int64_t position) {
  if (position >= args.entries.keys.size) return {};
  const auto [row, dim, format] = args.weights.of(args.entries.keys[position], position);
  return {row, args.entries.source(position).vector, dim, format};
}

// Adds N columns of several pairs' products to `dots`.
template <int N, class Row>
__device__ void multiply(const WeightGradientsArgs& args, const Pair* pairs, uint32_t column,
                         float (&dots)[kRowsInFlight]) {
  const Format format = args.gradient.format;
  Row rows[kRowsInFlight];
  typename Row::template Bits<N> row_bits[kRowsInFlight];
  AnyRow::Bits<N> gradient_bits[kRowsInFlight];
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) {
    const bool is_inside = column < pairs[i].dim;
    const uint8_t* gradient = static_cast<const uint8_t*>(args.gradient.data) +
                              (uint64_t{pairs[i].vector} * N << size_shift(format));
    rows[i] = Row::at(is_inside ? pairs[i].row : nullptr, pairs[i].format, pairs[i].dim);
    row_bits[i] = rows[i].template load<N>(column);
    gradient_bits[i] = AnyRow{{is_inside ? gradient : nullptr}, format}.load<N>(column);
  }
  finish_issuing_loads();
  const float limit = args.gradient.limit();
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) {
    const auto values = rows[i].template decode<N>(row_bits[i]);
    const auto gradients = AnyRow{{}, format}.decode<N>(gradient_bits[i]);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      dots[i] += values.at[j] * OutputGradient::clip(gradients.at[j], limit);
    }
  }
}

template <int N, class Row>
__global__ __launch_bounds__(kThreads) void weight_gradients_kernel(
    const __grid_constant__ WeightGradientsArgs args) {
  __shared__ Pair pairs[kThreads];
  pairs[threadIdx.x] = pair_at(args, thread_in_grid());
  const uint32_t max_dim = max_in_warp(pairs[threadIdx.x].dim);
  __syncwarp();

  // A team has as many entries as members, so it needs enough of them to fill its batches.
  const uint32_t width = max_dim * (kColumnsPerMember / N);
  const Team team = Team::for_width(
      min(max(width, kRowsInFlight * kColumnsPerMember), kWarpSize * kColumnsPerMember));
  const uint32_t end = threadIdx.x - team.member() + team.size();
  float result = 0;
#pragma unroll 1
  for (uint32_t first = end - team.size(); first < end; first += kRowsInFlight) {
    float dots[kRowsInFlight] = {};
#pragma unroll 1
    for (uint32_t column = team.member() * N; column < max_dim; column += team.size() * N) {
      multiply<N, Row>(args, pairs + first, column, dots);
    }
    team.reduce_in_warp(dots, [](float left, float right) { return left + right; });
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (threadIdx.x == first + i) result = dots[i];
    }
  }
  if (thread_in_grid() >= args.entries.keys.size) return;
  args.results[thread_in_grid()] = result * args.entries.source(thread_in_grid()).factor;
}

}  // namespace

extern "C" cudaError_t serrate_weight_gradients(const WeightGradientsArgs& args,
                                                cudaStream_t stream) {
  return with_trainable_row(
      args.format, args.weights.cache.differ_from(args.format), [&](auto row) {
        using Row = decltype(row);
        const auto kernel = args.vector_width == 4 ? weight_gradients_kernel<4, Row>
                                                   : weight_gradients_kernel<1, Row>;
        return launch(kernel, Grid::of_threads(args.entries.keys.size, kThreads), stream, args);
      });
}

}  // namespace serrate::embedding
