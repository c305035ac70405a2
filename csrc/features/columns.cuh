// One launch that maps each value of many columns to an int64.
//
// Columns are cut into tiles of equal size, and a block owns one tile, so a few long columns among
// many short ones fill the GPU evenly. The table of columns travels as a kernel parameter: nothing
// is uploaded, nothing waits, and a CUDA graph keeps its own copy.
//
// A Transform is a small type with
//   using Input = ...;
//   struct Parameters { ... };   // of one column
//   __device__ static void apply(const Parameters&, const Input (&)[N], int64_t (&)[N]);
// The whole block calls `apply`, each thread with N values of the same column.
#pragma once

#include "common/access.cuh"
#include "common/launch.cuh"

namespace serrate::features {

template <class Parameters>
struct Column {
  const void* input;
  int64_t stride;  // in elements
  int64_t* output;
  int64_t size;  // not zero
  Parameters parameters;
};

template <class Parameters>
struct ColumnsArgs {
  const Column<Parameters>* columns;  // on the host
  int64_t num_columns;
  int64_t input_bytes;  // of one value
};

constexpr int kColumnThreads = 256;
constexpr int kValuesPerThread = 4;
constexpr int kValuesPerTile = kColumnThreads * kValuesPerThread;

template <class Parameters, int Capacity>
struct ColumnTable {
  int32_t num_columns;
  uint32_t first_tiles[Capacity];
  Column<Parameters> columns[Capacity];

  __device__ int column_of(uint32_t tile) const {
    int column = 0;
#pragma unroll
    for (int step = Capacity / 2; step > 0; step /= 2) {
      if (column + step < num_columns && first_tiles[column + step] <= tile) column += step;
    }
    return column;
  }
};

template <class Transform, class Table>
__global__ __launch_bounds__(kColumnThreads) void columns_kernel(
    const __grid_constant__ Table table) {
  using Input = typename Transform::Input;
  const int index = table.column_of(blockIdx.x);
  const auto& column = table.columns[index];
  const int64_t first = int64_t{blockIdx.x - table.first_tiles[index]} * kValuesPerTile;
  const int count = min(column.size - first, int64_t{kValuesPerTile});

  const Input* input = static_cast<const Input*>(column.input) + first * column.stride;
  Input values[kValuesPerThread];
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    const int position = i * kColumnThreads + threadIdx.x;
    values[i] = position < count ? load<Input>(input + position * column.stride) : Input{};
  }

  int64_t results[kValuesPerThread];
  Transform::apply(column.parameters, values, results);

  int64_t* output = column.output + first;
#pragma unroll
  for (int i = 0; i < kValuesPerThread; ++i) {
    const int position = i * kColumnThreads + threadIdx.x;
    if (position < count) store_streaming(output + position, results[i]);
  }
}

template <class Transform, int Capacity, class Parameters>
cudaError_t launch_in_tables(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  using Table = ColumnTable<Parameters, Capacity>;
  for (int64_t next = 0; next < args.num_columns;) {
    Table table = {};
    int64_t num_tiles = 0;
    for (int& i = table.num_columns; i < Capacity && next < args.num_columns; ++i, ++next) {
      table.columns[i] = args.columns[next];
      table.first_tiles[i] = num_tiles;
      num_tiles += ceil_div(args.columns[next].size, kValuesPerTile);
    }
    const cudaError_t status =
        launch(columns_kernel<Transform, Table>, {num_tiles, kColumnThreads}, stream, table);
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

// A launch copies the whole table, used or not, so a few columns get a small one.
template <class Transform, class Parameters>
cudaError_t launch_columns(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  constexpr int kFew = 32, kMany = 256;
  return args.num_columns <= kFew ? launch_in_tables<Transform, kFew>(args, stream)
                                  : launch_in_tables<Transform, kMany>(args, stream);
}

}  // namespace serrate::features
