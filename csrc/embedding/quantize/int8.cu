// Converts rows of floats to rows of 8-bit codes with a scale and a bias, and back.
//
// A row may hold several features, each of which is coded on its own. A team of up to 32 lanes owns
// one feature of one row, and each lane four columns at a time. To quantise, the team reads them
// twice: for their range, and then from the cache. Memory limits the speed.

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "embedding/batch/columns.cuh"
#include "embedding/tables/output.cuh"
#include "embedding/tables/readers.cuh"

namespace serrate::embedding {

struct Int8Args {       // [rust]
  OutputMatrix floats;  // Both matrices are contiguous.
  const uint8_t* bytes;
  int64_t num_rows;
  FeatureColumns columns;  // Without offsets, a row is one feature.
  Divisor num_features;
  uint32_t team_shift;  // A team has 2^team_shift lanes.
  bool is_lookup;       // FBGEMM codes a lookup's output with another formula.
  bool has_range_first;
  bool has_half_range;  // The scale and the bias are float16.
};

namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;

// The feature of a row that one team converts.
struct Cell {
  int64_t row;
  ColumnRange columns;
  uint8_t* codes;
  uint8_t* range;
  uint32_t lane;
  uint32_t team_size;

  __device__ static Cell of_thread(const Int8Args& args) {
    const uint32_t team_size = 1 << args.team_shift, width = args.floats.width;
    const auto [row, feature] = args.num_features.divide(thread_in_grid() >> args.team_shift);
    ColumnRange columns = {0, width, true};
    if (args.columns.dim_offsets.size > 0) columns = args.columns.of(feature);
    if (row >= args.num_rows) columns.count = 0;

    const uint64_t range_bytes = args.has_half_range ? sizeof(__half2) : sizeof(ScaleAndBias);
    const uint64_t row_bytes = width + args.num_features.value * range_bytes;
    uint8_t* start =
        const_cast<uint8_t*>(args.bytes) + row * row_bytes + columns.first + feature * range_bytes;
    return {static_cast<int64_t>(row),
            columns,
            args.has_range_first ? start + range_bytes : start,
            args.has_range_first ? start : start + columns.count,
            threadIdx.x & (team_size - 1),
            team_size};
  }

  // Calls `visit(column, width)` for this lane's vectors, with the width as a constant.
  template <class Visit>
  __device__ void for_each_vector(uint32_t float_alignment, Visit visit) const {
    const auto visit_all = [&](auto width) {
#pragma unroll 4
      for (uint32_t column = lane * width; column < columns.count; column += team_size * width) {
        visit(column, width);
      }
    };
    if ((float_alignment | columns.count | reinterpret_cast<uintptr_t>(codes)) % kWidth == 0) {
      visit_all(Constant<kWidth>{});
    } else {
      visit_all(Constant<1>{});
    }
  }
};

template <class Scalar>
__global__ __launch_bounds__(kThreads) void quantize_kernel(const __grid_constant__ Int8Args args) {
  const Cell cell = Cell::of_thread(args);
  const FloatRow<Scalar> row = {static_cast<const Scalar*>(args.floats.data) +
                                cell.row * args.floats.width + cell.columns.first};
  const uint32_t alignment = reinterpret_cast<uintptr_t>(row.data) / sizeof(Scalar);
  const auto read = [&](uint32_t column, auto width) {
    return row.template decode<width>(row.template load<width>(column));
  };

  float low = INFINITY, high = -INFINITY;
  cell.for_each_vector(alignment, [&](uint32_t column, auto width) {
    for (const float value : read(column, width).at) {
      low = fminf(low, value), high = fmaxf(high, value);
    }
  });
  for (uint32_t distance = cell.team_size / 2; distance > 0; distance /= 2) {
    low = fminf(low, __shfl_xor_sync(kWholeWarp, low, distance));
    high = fmaxf(high, __shfl_xor_sync(kWholeWarp, high, distance));
  }
  if (cell.row >= args.num_rows) return;
  if (cell.columns.count == 0) low = high = 0;

  // Adding zero makes one of the two zeros, whichever the minimum has met first.
  const float bias = low + 0.0f, extent = high + 0.0f - bias, scale = extent / 255;
  const float inverse = 255 / (args.is_lookup ? __fmul_rn(scale, 255) + 1e-8f : extent + 1e-20f);
  if (cell.lane == 0) ScaleAndBias{scale, bias}.write(cell.range);
  cell.for_each_vector(alignment, [&](uint32_t column, auto width) {
    const auto values = read(column, width);
    Vector<uint8_t, width> codes;
#pragma unroll
    for (int i = 0; i < width; ++i) {
      codes.at[i] = __float2uint_rn(fminf(fmaxf((values.at[i] - bias) * inverse, 0), 255));
    }
    store_streaming(cell.codes + column, codes);
  });
}

__global__ __launch_bounds__(kThreads) void dequantize_kernel(
    const __grid_constant__ Int8Args args) {
  const Cell cell = Cell::of_thread(args);
  if (cell.columns.count == 0) return;
  Int8Row row = {cell.codes, {NAN, NAN}};
  if (args.has_half_range) {
    const auto halves = load_unaligned<Vector<__half, 2>>(cell.range);
    row.range = {halves.at[0], halves.at[1]};
  } else if (cell.columns.is_as_stated) {
    row.range = ScaleAndBias::read(cell.range);
  }
  cell.for_each_vector(args.floats.width | cell.columns.first, [&](uint32_t column, auto width) {
    const auto values = row.decode<width>(row.load<width>(column));
    args.floats.store(cell.row * args.floats.width + cell.columns.first + column, values);
  });
}

Grid grid_for(const Int8Args& args) {
  return Grid::of_threads(args.num_rows * args.num_features.value << args.team_shift, kThreads);
}

}  // namespace

extern "C" cudaError_t serrate_quantize(const Int8Args& args, cudaStream_t stream) {
  return with_float(args.floats.format, [&](auto scalar) {
    return launch(quantize_kernel<decltype(scalar)>, grid_for(args), stream, args);
  });
}

extern "C" cudaError_t serrate_dequantize(const Int8Args& args, cudaStream_t stream) {
  return launch(dequantize_kernel, grid_for(args), stream, args);
}

}  // namespace serrate::embedding
