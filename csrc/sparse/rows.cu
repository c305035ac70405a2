// Picks rows from many matrices in one launch, and adds their gradients back up.
//
// A block owns an equal tile of one output matrix, and a thread some vectors of that tile. Memory
// limits the speed.
//
// The gradient uses no atomics. All picks, here called *entries*, are sorted by their row, numbered
// through all matrices, and a thread adds a row's entries in that order. A row that the whole batch
// picks would keep its thread busy for long. So the sorted entries are split into fixed *chunks*,
// and each chunk whose entries have the same row is summed first.

#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"
#include "common/number.cuh"
#include "sparse/inline_list.cuh"

namespace serrate::sparse {

struct StridedRows {  // [rust]
  char* data;
  int64_t stride_bytes;
};

// The `index_select` of one matrix.
struct SelectArgs {  // [rust]
  Indices picks;
  StridedRows matrix;  // The gradient writes the matrix, and reads `picked`.
  StridedRows picked;  // A pick that is out of range gets zeros.
  uint64_t num_rows;
  Divisor vectors_per_row;
  // The tiles, rows and entries of all earlier selects.
  int64_t first_tile;
  int64_t first_row;
  int64_t first_entry;
};

struct PickRowsArgs {  // [rust]
  InlineList<SelectArgs> selects;
  int64_t num_tiles;
  uint32_t vector_bytes;
};

struct RowKeysArgs {  // [rust]
  InlineList<SelectArgs> selects;
  int32_t* keys;  // Each entry's row, or `num_rows` for an entry out of range.
  int64_t num_entries;
  int64_t num_rows;
};

struct RowSumsArgs {  // [rust]
  InlineList<SelectArgs> selects;
  const int32_t* keys;  // The keys are sorted.
  const int32_t* entries;
  int64_t num_entries;
  int64_t num_rows;
  int64_t num_tiles;
  Divisor max_vectors;  // The vectors in the widest row.
  VectorType vector;
};

namespace {

// A tile has `kThreads * kCopiesPerThread` vectors, or `kThreads` in the gradient.
constexpr int kThreads = 256;        // [rust]
constexpr int kCopiesPerThread = 4;  // [rust]
constexpr int kChunkSize = 32;

template <class Vec>
__global__ __launch_bounds__(kThreads) void pick_kernel(const __grid_constant__ PickRowsArgs args) {
  const SelectArgs select = args.selects.find(&SelectArgs::first_tile, blockIdx.x);
  const int64_t first =
      (blockIdx.x - select.first_tile) * kThreads * kCopiesPerThread + threadIdx.x;
  const auto row_and_column = [&](int i) {
    return select.vectors_per_row.divide(first + i * kThreads);
  };

  uint64_t rows[kCopiesPerThread];
  Vec vectors[kCopiesPerThread];
#pragma unroll
  for (int i = 0; i < kCopiesPerThread; ++i) {
    rows[i] = select.picks[min(row_and_column(i).quotient, uint64_t(select.picks.size - 1))];
  }
#pragma unroll
  for (int i = 0; i < kCopiesPerThread; ++i) {
    const char* row = select.matrix.data + rows[i] * select.matrix.stride_bytes;
    vectors[i] = load_or_zeros<Vec>(rows[i] < select.num_rows,
                                    row + row_and_column(i).remainder * sizeof(Vec));
  }
#pragma unroll
  for (int i = 0; i < kCopiesPerThread; ++i) {
    const auto [entry, column] = row_and_column(i);
    if (entry >= select.picks.size) break;
    store_streaming(select.picked.data + entry * select.picked.stride_bytes + column * sizeof(Vec),
                    vectors[i]);
  }
}

__global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ RowKeysArgs args) {
  const int64_t entry = thread_in_grid();
  if (entry >= args.num_entries) return;
  const SelectArgs& select = args.selects.find(&SelectArgs::first_entry, entry);
  const uint64_t row = select.picks[entry - select.first_entry];
  args.keys[entry] = row < select.num_rows ? select.first_row + row : args.num_rows;
}

template <class T, int N>
struct Adder {
  using Vec = Vector<T, N>;
  using Partial = Sums<T, N>;

  Partial* chunks;  // The shape is [chunks, max_vectors].
  int32_t* bounds;  // The first entry of each row, followed by the last row's end.

  template <int InFlight>
  __device__ static void add_entries(Partial& sums, const RowSumsArgs& args,
                                     const SelectArgs& select, int64_t column, uint32_t begin,
                                     uint32_t end) {
    const int64_t stride = select.picked.stride_bytes;
    const char* first = select.picked.data + column * sizeof(Vec) - select.first_entry * stride;
    for (; begin < end; begin += InFlight) {
      int32_t entries[InFlight];
      Vec terms[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) entries[i] = __ldg(args.entries + min(begin + i, end - 1));
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        terms[i] = load_or_zeros<Vec>(begin + i < end, first + entries[i] * stride);
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) sums.add(terms[i]);
    }
  }
};

// Sums the chunks. The first threads also find the rows' bounds, which saves a launch.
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

  const auto [chunk, column] = args.max_vectors.divide(thread);
  if (chunk >= args.num_entries / kChunkSize) return;
  const uint32_t begin = chunk * kChunkSize, end = begin + kChunkSize;
  const int32_t row = args.keys[begin];
  if (row != args.keys[end - 1] || row == args.num_rows) return;
  const SelectArgs& select = args.selects.find(&SelectArgs::first_row, row);
  if (column >= select.vectors_per_row.value) return;
  Sums<T, N> sums;
  adder.template add_entries<8>(sums, args, select, column, begin, end);
  adder.chunks[thread] = sums;
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void sums_kernel(const __grid_constant__ RowSumsArgs args,
                                                        const Adder<T, N> adder) {
  const SelectArgs& select = args.selects.find(&SelectArgs::first_tile, blockIdx.x);
  const int64_t index = (blockIdx.x - select.first_tile) * kThreads + threadIdx.x;
  const auto [row, column] = select.vectors_per_row.divide(index);
  if (row >= select.num_rows) return;
  uint32_t begin = adder.bounds[select.first_row + row];
  const uint32_t end = adder.bounds[select.first_row + row + 1];

  Sums<T, N> sums;
  const uint32_t first_chunk = ceil_div(begin, kChunkSize), end_chunk = end / kChunkSize;
  if (first_chunk < end_chunk) {
    adder.template add_entries<4>(sums, args, select, column, begin, first_chunk * kChunkSize);
#pragma unroll 8
    for (uint32_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
      sums.add(adder.chunks[chunk * args.max_vectors.value + column]);
    }
    begin = end_chunk * kChunkSize;
  }
  adder.template add_entries<4>(sums, args, select, column, begin, end);
  char* target = select.matrix.data + row * select.matrix.stride_bytes;
  reinterpret_cast<Vector<T, N>*>(target)[column] = sums.rounded();
}

}  // namespace

extern "C" cudaError_t serrate_pick_rows(const PickRowsArgs& args, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.vector_bytes, [&](auto bytes) {
    return launch(pick_kernel<Word<bytes>>, {args.num_tiles, kThreads}, stream, args);
  });
}

extern "C" cudaError_t serrate_row_keys(const RowKeysArgs& args, cudaStream_t stream) {
  return launch(keys_kernel, Grid::of_threads(args.num_entries, kThreads), stream, args);
}

extern "C" cudaError_t serrate_row_sums(const WithScratch<RowSumsArgs>& call, cudaStream_t stream) {
  const RowSumsArgs& args = call.args;
  return with_vector(args.vector, [&](auto element, auto width) {
    using T = decltype(element);
    using Partial = Sums<T, width>;
    const int64_t num_partials = args.num_entries / kChunkSize * args.max_vectors.value;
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
