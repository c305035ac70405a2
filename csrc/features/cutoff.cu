// Cuts off many ragged columns at once. With a limit of 2 that drops on the left,
//
//   [[1, 2, 3, 4], [5]]  ->  [[3, 4], [5]]
//
// A column of two levels keeps that many inner rows of each sequence, and pads a shorter one with
// empty rows. Either way, each output row is one range of the values, and there are three kernels:
//   Measure  counts the values that each tile of rows keeps, whose sums the host then waits for,
//   Place    writes the offsets, and how far each row's values move,
//   Copy     fills equal tiles of the values, so that no length of row slows it.
// Memory limits the speed.

#include <cub/block/block_reduce.cuh>

#include "common/divisor.cuh"
#include "common/segment_map.cuh"
#include "features/columns.cuh"

namespace serrate::features {

constexpr int kCutoffTileSize = 1024;  // [rust]

struct Cutoff {  // [rust]
  const char* values;
  int64_t value_stride;  // The stride is in bytes.
  int64_t num_values;
  Indices offsets;
  Indices outer;  // A column of one level has none.
  Divisor limit;
  bool drops_left;
  bool pads_left;

  int64_t first_tile;  // The tiles of all columns are numbered in turn.
  int64_t* moves;      // For each output row, the distance from its values back to their source.
  MutableIndices new_offsets;
  MutableIndices new_outer;
  MutableIndices num_dropped;  // Only a column of one level has these two.
  MutableIndices num_padded;
};

// The column is in device memory, because a few hundred would not fit a kernel's parameters.
struct CutoffTask {  // [rust]
  const Cutoff* column;
  int64_t* tile_sums;  // Measure writes them, and Place reads their prefix sums.
};

namespace {

using CutoffTile = Tile<kCutoffTileSize / kTileThreads>;
constexpr int N = CutoffTile::kPerThread;
static_assert(kTileThreads == kMapThreads);

struct Range {
  int64_t first;
  int64_t count;
  int64_t num_dropped;

  // Whatever the offsets hold, it lies within the `size` items.
  __device__ static Range of(const Indices& offsets, int64_t index, int64_t size) {
    const int64_t first = clamp(offsets[index], size);
    return {first, max(clamp(offsets[index + 1], size) - first, int64_t{0}), 0};
  }

  __device__ Range cut(const Cutoff& column) const {
    const int64_t excess = max(count - int64_t(column.limit.value), int64_t{0});
    return {first + (column.drops_left ? excess : 0), count - excess, excess};
  }
};

__device__ Range values_of(const Cutoff& column, int64_t row) {
  if (row >= column.new_offsets.size - 1) return {};
  if (column.outer.size == 0) return Range::of(column.offsets, row, column.num_values).cut(column);
  const auto [sequence, slot] = column.limit.divide(row);
  const Range kept = Range::of(column.outer, sequence, column.offsets.size - 1).cut(column);
  const uint64_t position = slot - (column.pads_left ? column.limit.value - kept.count : 0);
  if (position >= kept.count) return {};
  return Range::of(column.offsets, kept.first + position, column.num_values);
}

__device__ int64_t index_of(const CutoffTile& tile, const Cutoff& column) {
  return column.first_tile + uint64_t(tile.first) / CutoffTile::kSize;
}

struct Measure {
  using Tile = CutoffTile;

  __device__ static void run(const Tile& tile, const CutoffTask& task) {
    const Cutoff column = *task.column;
    int64_t sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += values_of(column, tile.first + tile.position(i)).count;
    using Reduce = cub::BlockReduce<int64_t, kTileThreads>;
    __shared__ Reduce::TempStorage storage;
    sum = Reduce(storage).Sum(sum);
    if (threadIdx.x == 0) task.tile_sums[index_of(tile, column)] = sum;
  }
};

struct Place {
  using Tile = CutoffTile;

  __device__ static void run(const Tile& tile, const CutoffTask& task) {
    const Cutoff column = *task.column;
    int64_t passed = task.tile_sums[index_of(tile, column)] - task.tile_sums[column.first_tile];
    Range ranges[N];
#pragma unroll
    for (int i = 0; i < N; ++i) ranges[i] = values_of(column, tile.first + tile.position(i));

    using Scan = cub::BlockScan<int64_t, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      int64_t offset, sum;
      Scan(storage[i]).ExclusiveSum(ranges[i].count, offset, sum);
      write(column, tile.first + tile.position(i), passed + offset, ranges[i]);
      passed += sum;
    }
  }

  __device__ static void write(const Cutoff& column, int64_t row, int64_t offset, Range range) {
    if (row < column.new_outer.size) column.new_outer.set(row, row * column.limit.value);
    if (row >= column.new_offsets.size) return;
    column.new_offsets.set(row, offset);
    column.moves[row] = range.first - offset;
    if (row >= column.num_dropped.size) return;
    column.num_dropped.set(row, range.num_dropped);
    column.num_padded.set(row, column.limit.value - range.count);
  }
};

template <class Value>
struct Copy {
  using Tile = CutoffTile;

  __device__ static void run(const Tile& tile, const CutoffTask& task) {
    const Cutoff column = *task.column;
    const Indices offsets = bit_cast<Indices>(column.new_offsets);
    const SegmentRange range = segments_between(tile.first, tile.first + tile.size - 1, offsets);
    const SegmentMap<N> rows(tile.first, offsets, range);
    Value values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int64_t row = max(rows[tile.position(i)], int64_t{0});
      const uint64_t source = tile.first + tile.position(i) + load<int64_t>(column.moves + row);
      values[i] = load_or_zeros<Value>(tile.has(i) && source < column.num_values,
                                       column.values + source * column.value_stride);
    }
    tile.write<Value>([&](int i) { return values[i]; });
  }
};

}  // namespace

// For the first two, a column has an item for each of its new offsets.
extern "C" cudaError_t serrate_measure_cutoffs(const ColumnsArgs<CutoffTask>& args,
                                               cudaStream_t stream) {
  return launch_listed<Measure>(args, stream);
}

extern "C" cudaError_t serrate_place_cutoffs(const ColumnsArgs<CutoffTask>& args,
                                             cudaStream_t stream) {
  return launch_listed<Place>(args, stream);
}

// A column's items are its new values, and its stride is their size.
extern "C" cudaError_t serrate_copy_cutoffs(const ColumnsArgs<CutoffTask>& args,
                                            cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.columns[0].stride_bytes, [&](auto bytes) {
    return launch_listed<Copy<Word<bytes>>>(args, stream);
  });
}

}  // namespace serrate::features
