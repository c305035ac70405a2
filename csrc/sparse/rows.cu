// Picks rows from many matrices in one launch, and adds their gradients back up.
//
// A block owns an equal tile of one matrix that is written, and a thread some of its units. Memory
// limits the speed.
//
// The gradient has no atomics. All picks, here *entries*, are sorted by their row, numbered through
// all matrices, and a thread adds a row's entries in that order. So that a row which the whole
// batch picks keeps no thread for long, each fixed *chunk* of entries that has one row is summed
// first.

#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"
#include "common/number.cuh"
#include "sparse/table.cuh"

namespace serrate::sparse {

struct Lookup {
  Indices picks;
  char* matrix;  // the gradient's is written
  int64_t matrix_stride;
  char* picked;  // a pick that is out of range gets zeros
  int64_t picked_stride;
  uint64_t num_rows;
  Divisor units_per_row;
  // Counted through the earlier lookups.
  int64_t first_tile;
  int64_t first_row;
  int64_t first_entry;
};

struct RowsArgs {
  Table<Lookup> lookups;
  int64_t num_tiles;
  uint32_t unit_bytes;
};

struct KeysArgs {
  Table<Lookup> lookups;
  int32_t* keys;  // each entry's row, and `num_rows` for one out of range
  int64_t num_entries;
  int64_t num_rows;
};

struct RowSumsArgs {
  Table<Lookup> lookups;
  const int32_t* keys;  // sorted
  const int32_t* entries;
  int64_t num_entries;
  int64_t num_rows;
  int64_t num_tiles;
  Divisor most_units;  // in a row
  VectorType unit;
};

static_assert(sizeof(Lookup) == 112 && sizeof(RowsArgs) == 3616 && sizeof(KeysArgs) == 3624);
static_assert(sizeof(WithScratch<RowSumsArgs>) == 3680);

namespace {

// `src/sparse/rows/cuda.rs` counts the tiles.
constexpr int kThreads = 256;
constexpr int kCopiesPerThread = 4;
constexpr int kChunkSize = 32;

template <class Unit>
__global__ __launch_bounds__(kThreads) void pick_kernel(const __grid_constant__ RowsArgs args) {
  const Lookup lookup = args.lookups.find(&Lookup::first_tile, blockIdx.x);
  const int64_t first =
      (blockIdx.x - lookup.first_tile) * kThreads * kCopiesPerThread + threadIdx.x;
  const auto place = [&](int i) { return lookup.units_per_row.divide(first + i * kThreads); };

  uint64_t rows[kCopiesPerThread];
  Unit units[kCopiesPerThread];
#pragma unroll
  for (int i = 0; i < kCopiesPerThread; ++i) {
    rows[i] = lookup.picks[min(place(i).quotient, uint64_t(lookup.picks.size - 1))];
  }
#pragma unroll
  for (int i = 0; i < kCopiesPerThread; ++i) {
    const char* row = lookup.matrix + rows[i] * lookup.matrix_stride;
    units[i] =
        load_or_zeros<Unit>(rows[i] < lookup.num_rows, row + place(i).remainder * sizeof(Unit));
  }
#pragma unroll
  for (int i = 0; i < kCopiesPerThread; ++i) {
    const auto [entry, column] = place(i);
    if (entry >= lookup.picks.size) break;
    store_streaming(lookup.picked + entry * lookup.picked_stride + column * sizeof(Unit), units[i]);
  }
}

__global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ KeysArgs args) {
  const int64_t entry = thread_in_grid();
  if (entry >= args.num_entries) return;
  const Lookup& lookup = args.lookups.find(&Lookup::first_entry, entry);
  const uint64_t row = lookup.picks[entry - lookup.first_entry];
  args.keys[entry] = row < lookup.num_rows ? lookup.first_row + row : args.num_rows;
}

template <class T, int N>
struct Adder {
  using Unit = Vector<T, N>;
  using Partial = Sums<T, N>;

  Partial* chunks;  // [chunk, most_units]
  int32_t* bounds;  // where each row's entries begin, and the last one's end

  template <int InFlight>
  __device__ static void add_entries(Partial& sums, const RowSumsArgs& args, const Lookup& lookup,
                                     int64_t column, uint32_t begin, uint32_t end) {
    const int64_t stride = lookup.picked_stride;
    const char* first = lookup.picked + column * sizeof(Unit) - lookup.first_entry * stride;
    for (; begin < end; begin += InFlight) {
      int32_t entries[InFlight];
      Unit terms[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) entries[i] = __ldg(args.entries + min(begin + i, end - 1));
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        terms[i] = load_or_zeros<Unit>(begin + i < end, first + entries[i] * stride);
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) sums.add(terms[i]);
    }
  }
};

// The first threads also find the bounds, which spares a launch.
template <class T, int N>
__global__ __launch_bounds__(kThreads) void chunks_kernel(const __grid_constant__ RowSumsArgs args,
                                                          const Adder<T, N> adder) {
  const int64_t thread = thread_in_grid();
  if (thread <= args.num_rows) {
    uint32_t low = 0, high = args.num_entries;
    while (low < high) {
      const uint32_t middle = (low + high) >> 1;
      if (__ldg(args.keys + middle) < thread) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    adder.bounds[thread] = low;
  }

  const auto [chunk, column] = args.most_units.divide(thread);
  if (chunk >= args.num_entries / kChunkSize) return;
  const uint32_t begin = chunk * kChunkSize, end = begin + kChunkSize;
  const int32_t row = args.keys[begin];
  if (row != args.keys[end - 1] || row == args.num_rows) return;
  const Lookup& lookup = args.lookups.find(&Lookup::first_row, row);
  if (column >= lookup.units_per_row.value) return;
  Sums<T, N> sums;
  adder.template add_entries<8>(sums, args, lookup, column, begin, end);
  adder.chunks[thread] = sums;
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void sums_kernel(const __grid_constant__ RowSumsArgs args,
                                                        const Adder<T, N> adder) {
  const Lookup& lookup = args.lookups.find(&Lookup::first_tile, blockIdx.x);
  const int64_t unit = (blockIdx.x - lookup.first_tile) * kThreads + threadIdx.x;
  const auto [row, column] = lookup.units_per_row.divide(unit);
  if (row >= lookup.num_rows) return;
  uint32_t begin = adder.bounds[lookup.first_row + row];
  const uint32_t end = adder.bounds[lookup.first_row + row + 1];

  Sums<T, N> sums;
  const uint32_t first_chunk = ceil_div(begin, kChunkSize), end_chunk = end / kChunkSize;
  if (first_chunk < end_chunk) {
    adder.template add_entries<4>(sums, args, lookup, column, begin, first_chunk * kChunkSize);
#pragma unroll 8
    for (uint32_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
      sums.add(adder.chunks[chunk * args.most_units.value + column]);
    }
    begin = end_chunk * kChunkSize;
  }
  adder.template add_entries<4>(sums, args, lookup, column, begin, end);
  char* target = lookup.matrix + row * lookup.matrix_stride;
  reinterpret_cast<Vector<T, N>*>(target)[column] = sums.rounded();
}

}  // namespace

extern "C" cudaError_t serrate_pick_rows(const RowsArgs& args, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.unit_bytes, [&](auto bytes) {
    return launch(pick_kernel<Word<bytes>>, {args.num_tiles, kThreads}, stream, args);
  });
}

extern "C" cudaError_t serrate_row_keys(const KeysArgs& args, cudaStream_t stream) {
  return launch(keys_kernel, Grid::of_threads(args.num_entries, kThreads), stream, args);
}

extern "C" cudaError_t serrate_row_sums(const WithScratch<RowSumsArgs>& call, cudaStream_t stream) {
  const RowSumsArgs& args = call.args;
  return with_vector(args.unit, [&](auto element, auto width) {
    using T = decltype(element);
    using Partial = Sums<T, width>;
    const int64_t num_partials = args.num_entries / kChunkSize * args.most_units.value;
    if (!call.scratch) {
      *call.scratch_bytes = num_partials * sizeof(Partial) + (args.num_rows + 1) * sizeof(int32_t);
      return cudaSuccess;
    }
    auto* chunks = static_cast<Partial*>(call.scratch);
    const Adder<T, width> adder = {chunks, reinterpret_cast<int32_t*>(chunks + num_partials)};
    const Grid grid = Grid::of_threads(std::max(num_partials, args.num_rows + 1), kThreads);
    const cudaError_t status = launch(chunks_kernel<T, width>, grid, stream, args, adder);
    return status ? status
                  : launch(sums_kernel<T, width>, {args.num_tiles, kThreads}, stream, args, adder);
  });
}

}  // namespace serrate::sparse
