// Transforms many columns in one launch.
//
// Columns are split into tiles of equal size, and a block owns one tile, so a few long columns
// among many short ones fill the GPU evenly. A *layout* finds a block's tile, either in a list of
// tensors or in one packed tensor. A *transform* computes the tile's results:
//
//   struct Transform {
//     using Tile = features::Tile<N>;
//     __device__ static void run(const Tile&, const Parameters&);  // The whole block calls it.
//   };
//
// In a packed call, `Parameters::of_column` extracts one column's parameters from those of all.
#pragma once

#include "common/indices.cuh"
#include "common/number.cuh"
#include "features/tile.cuh"

namespace serrate::features {

// One input tensor, its output, and the parameters of its transform.
template <class Parameters>
struct Column {  // [rust]
  const char* input;
  int64_t stride_bytes;
  void* output;  // The output is contiguous.
  int64_t size;
  Parameters parameters;

  template <class Tile>
  __device__ Tile tile(int64_t start, int64_t end) const {
    Tile tile;
    tile.input = input + start * stride_bytes, tile.stride_bytes = stride_bytes;
    tile.output = output, tile.first = start, tile.size = min(end - start, int64_t{Tile::kSize});
    return tile;
  }
};

// Says how a packed call divides its single `Column` into many.
struct PackingArgs {  // [rust]
  int64_t num_columns;
  // The start of each column. If there are no offsets, every column has `Column::size` items, and
  // the columns lie `stride_bytes` apart.
  Indices offsets;
  int64_t stride_bytes;
};

template <class Parameters>
struct ColumnsArgs {                  // [rust]
  const Column<Parameters>* columns;  // This array and `packing` are in host memory.
  int64_t num_columns;
  const PackingArgs* packing;  // Null means a list. A packed call has one `Column`.
  Number dtype;                // The dtype of the inputs.
};

// The layout of a list of tensors. It is passed as a kernel parameter, so nothing is uploaded,
// nothing waits, and a CUDA graph keeps its own copy.
template <class Parameters, int Capacity>
struct ListLayout {
  int32_t num_columns;
  uint32_t first_blocks[Capacity];
  Column<Parameters> columns[Capacity];

  template <class Transform>
  __device__ void run() const {
    using Tile = typename Transform::Tile;
    int index = 0;
#pragma unroll
    for (int step = Capacity / 2; step > 0; step /= 2) {
      if (index + step < num_columns && first_blocks[index + step] <= blockIdx.x) index += step;
    }
    const Column<Parameters>& column = columns[index];
    const int64_t start = int64_t{blockIdx.x - first_blocks[index]} * Tile::kSize;
    Transform::run(column.template tile<Tile>(start, column.size), column.parameters);
  }
};

// The layout of one tensor that holds all columns.
template <class Parameters>
struct PackedLayout {
  Column<Parameters> whole;
  PackingArgs packing;

  template <class Tile>
  int64_t num_blocks() const {
    return packing.offsets.size ? whole.size / Tile::kSize + packing.num_columns
                                : Tile::count_for(whole.size) * packing.num_columns;
  }

  template <class Transform>
  __device__ void run() const {
    using Tile = typename Transform::Tile;
    uint32_t column;
    const Tile tile = packing.offsets.size ? offset_tile<Tile>(column) : strided_tile<Tile>(column);
    if (tile.size > 0) Transform::run(tile, whole.parameters.of_column(column));
  }

  // Neighbouring blocks take neighbouring columns, which share cache lines in a transposed input.
  template <class Tile>
  __device__ Tile strided_tile(uint32_t& column) const {
    const uint32_t num_columns = packing.num_columns;
    column = blockIdx.x % num_columns;
    Tile tile =
        whole.template tile<Tile>(int64_t{blockIdx.x / num_columns} * Tile::kSize, whole.size);
    tile.input += column * packing.stride_bytes;
    tile.first += column * whole.size;
    return tile;
  }

  // Tiles lie on a fixed grid, and each offset splits one tile in two. So column c begins in block
  // offsets[c] / kSize + c, which a binary search can find although the host never sees the
  // offsets.
  //
  // The search clamps each offset between those that it has already probed. Even if the offsets are
  // invalid, all blocks then agree on one ascending sequence, and write each result once.
  template <class Tile>
  __device__ Tile offset_tile(uint32_t& column) const {
    int64_t start = 0, end = whole.size;
    column = 0;
    for (uint32_t beyond = packing.num_columns; beyond - column > 1;) {
      const uint32_t middle = (column + beyond) / 2;
      const int64_t offset = min(max(packing.offsets[middle], start), end);
      if (uint32_t(uint64_t(offset) / Tile::kSize) + middle <= blockIdx.x) {
        column = middle, start = offset;
      } else {
        beyond = middle, end = offset;
      }
    }
    const int64_t on_grid = int64_t{blockIdx.x - column} * Tile::kSize;
    return whole.template tile<Tile>(max(start, on_grid), min(end, on_grid + Tile::kSize));
  }
};

template <class Transform, class Layout>
__global__ __launch_bounds__(kTileThreads, Transform::Tile::kMinBlocks) void columns_kernel(
    const __grid_constant__ Layout layout) {
  layout.template run<Transform>();
}

template <class Transform, int Capacity, class Parameters>
cudaError_t launch_in_batches(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  using Layout = ListLayout<Parameters, Capacity>;
  cudaError_t status = cudaSuccess;
  for (int64_t next = 0; next < args.num_columns && status == cudaSuccess;) {
    Layout list = {};
    int64_t num_blocks = 0;
    for (int& i = list.num_columns; i < Capacity && next < args.num_columns; ++i, ++next) {
      list.columns[i] = args.columns[next];
      list.first_blocks[i] = num_blocks;
      num_blocks += Transform::Tile::count_for(args.columns[next].size);
    }
    if (num_blocks > 0)
      status = launch(columns_kernel<Transform, Layout>, {num_blocks, kTileThreads}, stream, list);
  }
  return status;
}

// A launch copies the whole layout, unused entries included, so a short list gets a small one.
template <class Transform, class Parameters>
cudaError_t launch_listed(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  constexpr int kFew = 32, kMany = 256;
  return args.num_columns <= kFew ? launch_in_batches<Transform, kFew>(args, stream)
                                  : launch_in_batches<Transform, kMany>(args, stream);
}

template <class Transform, class Parameters>
cudaError_t launch_packed(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  const PackedLayout<Parameters> packed = {args.columns[0], *args.packing};
  const int64_t num_blocks = packed.template num_blocks<typename Transform::Tile>();
  if (packed.whole.size == 0) return cudaSuccess;
  return launch(columns_kernel<Transform, PackedLayout<Parameters>>, {num_blocks, kTileThreads},
                stream, packed);
}

template <class Transform, class Parameters>
cudaError_t launch_columns(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  return args.packing ? launch_packed<Transform>(args, stream)
                      : launch_listed<Transform>(args, stream);
}

// Launches the transform's instance for int32 or for int64 ids.
template <template <class> class Transform, class Parameters>
cudaError_t launch_on_ids(const ColumnsArgs<Parameters>& args, cudaStream_t stream) {
  return args.dtype == Number::kInt64 ? launch_columns<Transform<int64_t>>(args, stream)
                                      : launch_columns<Transform<int32_t>>(args, stream);
}

}  // namespace serrate::features
