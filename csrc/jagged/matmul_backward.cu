// The two gradients of `matmul.cuh`. Both are divided by their output, and write all of it, with
// zeros where there is no row or no weight. Moving `values` limits their speed.

#include "jagged/by_place.cuh"
#include "jagged/matmul.cuh"

namespace serrate::jagged {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 4;
constexpr int kMaxGroupSize = 16;

// weights[b * H + h, l] = the dot product of sums[b * H + h] and head h of row l of segment b.
//
// A lane owns one weight, and finds its two vectors. A group of neighbouring lanes then reads each
// of its members' vectors together, so that both loads and stores are coalesced.
template <class T, int N>
__global__ __launch_bounds__(kThreads) void dot_products_kernel(
    const __grid_constant__ Matmul matmul, const int group_size) {
  using Unit = Vector<T, N>;
  const auto [sums_row, position] = matmul.max_length.divide(thread_in_grid());
  const auto [segment, head] = matmul.num_heads.divide(sums_row);
  const bool has_weight = segment < matmul.num_segments();
  const Matmul::Rows rows = has_weight ? matmul.rows_of(segment) : Matmul::Rows{};
  const uint32_t num_units = matmul.units_per_head.value;
  const char* own_values =
      position < rows.count ? matmul.values.at(rows.first + position, head * num_units) : nullptr;
  const char* own_sums = matmul.sums.at(sums_row, 0);

  const int member = threadIdx.x & (group_size - 1);
  const auto of_member = [&](const char* address, int other) {
    return bit_cast<const char*>(
        __shfl_sync(kWholeWarp, bit_cast<uint64_t>(address), other, group_size));
  };
  Wide<T> weight = 0;
  const int num_members = __any_sync(kWholeWarp, own_values != nullptr) ? group_size : 0;
  for (int first = 0; first < num_members; first += kRowsInFlight) {
    const char *values[kRowsInFlight], *sums[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      values[i] = first + i < group_size ? of_member(own_values, first + i) : nullptr;
      sums[i] = of_member(own_sums, first + i);
    }
    Wide<T> dots[kRowsInFlight] = {};
    for (uint32_t unit = member; unit < num_units; unit += group_size) {
      Unit lefts[kRowsInFlight], rights[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        lefts[i] = load_or_zeros<Unit>(values[i], values[i] + unit * matmul.values.column_stride);
        rights[i] = load_or_zeros<Unit>(values[i], sums[i] + unit * matmul.sums.column_stride);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
        for (int k = 0; k < N; ++k) dots[i] += widen(lefts[i].at[k]) * widen(rights[i].at[k]);
      }
    }
    for (int distance = 1; distance < group_size; distance *= 2) {
#pragma unroll
      for (auto& dot : dots) dot += __shfl_xor_sync(kWholeWarp, dot, distance);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (member == first + i) weight = dots[i];
    }
  }
  if (has_weight) static_cast<T*>(matmul.output)[thread_in_grid()] = static_cast<T>(weight);
}

// values[offsets[b] + l, h * D + d] = weights[b * H + h, l] * sums[b * H + h, d].
template <class T, int N>
struct OuterProduct {
  using Unit = Vector<T, N>;
  static constexpr int kUnitsPerThread = 4;

  // Of head 0. Null for a row without weights.
  struct Row {
    const char* weight;
    const char* sums;
  };

  struct Factors {
    Unit sums;
    T weight;
  };

  Matmul matmul;

  __device__ Row locate(int64_t segment, uint64_t position) const {
    if (!is_real(segment, matmul.offsets) || position >= matmul.max_length.value) return {};
    const int64_t row = segment * matmul.num_heads.value;
    return {matmul.weights.at(row, position), matmul.sums.at(row, 0)};
  }

  __device__ Factors start(const Row& row, uint32_t column) const {
    const auto [head, unit] = matmul.units_per_head.divide_narrow(column);
    const char* sums = row.sums + head * matmul.sums.row_stride + unit * matmul.sums.column_stride;
    return {load_or_zeros<Unit>(row.weight, sums),
            load_or_zeros<T>(row.weight, row.weight + head * matmul.weights.row_stride)};
  }

  __device__ Unit finish(const Factors& factors, const Row&, uint32_t) const {
    Unit products;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      products.at[i] = static_cast<T>(widen(factors.weight) * widen(factors.sums.at[i]));
    }
    return products;
  }
};

}  // namespace

extern "C" cudaError_t serrate_dot_products(const Matmul& matmul, cudaStream_t stream) {
  int group_size = 1;
  while (group_size < std::min<int64_t>(matmul.units_per_head.value, kMaxGroupSize)) group_size *= 2;
  const int64_t num_weights =
      matmul.num_segments() * matmul.num_heads.value * matmul.max_length.value;
  return with_vector(matmul.type, [&](auto element, auto width) {
    return launch(dot_products_kernel<decltype(element), width>,
                  Grid::of_threads(num_weights, kThreads), stream, matmul, group_size);
  });
}

extern "C" cudaError_t serrate_outer_products(const Matmul& matmul, cudaStream_t stream) {
  const Extent extent = {matmul.num_rows * matmul.units_per_row, Divisor::of(matmul.units_per_row)};
  return with_vector(matmul.type, [&](auto element, auto width) {
    return launch_by_place({matmul.output, extent, matmul.offsets},
                           OuterProduct<decltype(element), width>{matmul}, stream);
  });
}

}  // namespace serrate::jagged
