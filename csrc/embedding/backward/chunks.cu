// Sums the chunks that lie inside one run, with a launch for each level of `sums.cuh`.
//
// On level 0 every entry reads its bag's gradient, so the L2 cache's rate limits the speed.

#include <algorithm>

#include "embedding/backward/sums.cuh"
#include "embedding/tables/table.cuh"

namespace serrate::embedding {

struct ChunksArgs {  // [rust]
  RunSums runs;
  TableList tables;
  uint32_t mean_dim;
  uint32_t crew_shift;  // 2^crew_shift teams share a chunk's entries, and at most 8.
  uint32_t vector_width;
};

namespace {

constexpr int kThreads = 128;

// A crew takes some columns of a chunk. The 2^parts_shift crews of a chunk cover the mean width at
// once, and a wider row in several rounds.
template <int N>
__global__ __launch_bounds__(kThreads,
                             8) void chunks_kernel(const __grid_constant__ ChunksArgs args,
                                                   const Crew crew, const uint32_t parts_shift) {
  constexpr int kRowsInFlight = N == 1 ? 1 : 4;
  const RunSums& runs = args.runs;
  const uint32_t chunk = thread_in_grid() >> (crew.threads_shift() + parts_shift);
  const int64_t key = runs.key_of(0, chunk, args.tables.no_key);
  if (key == args.tables.no_key) return;

  const Chunk entries = {chunk << runs.chunk_shift, 1u << runs.chunk_shift};
  const auto source_of = [&](uint32_t position) { return runs.entries.source(position); };
  const float limit = runs.gradient.limit();
  const uint32_t part = thread_in_grid() >> crew.threads_shift() & ((1 << parts_shift) - 1);
  const uint32_t part_size = Slice<N>::kVectors << crew.team.shift;
  Slice<N> slice = {crew.team, args.tables.table_of(key).dim(), part * part_size};
#pragma unroll 1
  for (; slice.first_vector * N < slice.dim; slice.first_vector += part_size << parts_shift) {
    Eight<float> sums = {};
    runs.add_entries<kRowsInFlight>(crew, slice, entries, source_of, limit, sums);
    crew.add_up(sums.at);
    if (crew.rank() == 0) slice.write(runs.sum_of(0, chunk), [&](int i) { return sums.at[i]; });
  }
}

// Only latency counts on the upper levels, so a thread takes one column and loads it all at once.
__global__ __launch_bounds__(kThreads) void upper_chunks_kernel(
    const __grid_constant__ ChunksArgs args, const uint32_t level, const uint32_t columns_shift) {
  const RunSums& runs = args.runs;
  const uint32_t chunk = thread_in_grid() >> columns_shift;
  const uint32_t column = thread_in_grid() & ((1 << columns_shift) - 1);
  const int64_t key = runs.key_of(level, chunk, args.tables.no_key);
  if (key == args.tables.no_key || column >= args.tables.table_of(key).dim()) return;

  float children[1 << kFanInShift], sum = 0;
#pragma unroll
  for (int i = 0; i < 1 << kFanInShift; ++i) {
    children[i] = runs.sum_of(level - 1, (chunk << kFanInShift) + i)[column];
  }
  finish_issuing_loads();
#pragma unroll
  for (const float child : children) sum += child;
  runs.sum_of(level, chunk)[column] = sum;
}

cudaError_t sum_level(const ChunksArgs& args, uint32_t level, cudaStream_t stream) {
  const int64_t num_chunks = args.runs.num_chunks(level);
  if (level == 0) {
    const uint32_t row_shift = Team::for_width(args.mean_dim).shift;
    const Crew crew = {{std::min(row_shift, kWarpShift - args.crew_shift)}, args.crew_shift};
    const Grid grid = Grid::of_threads(num_chunks << (row_shift + crew.shift), kThreads);
    const auto kernel = args.vector_width == 4 ? chunks_kernel<4> : chunks_kernel<1>;
    return launch(kernel, grid, stream, args, crew, row_shift - crew.team.shift);
  }
  const uint32_t columns_shift =
      Team::for_width(args.runs.stride).shift + __builtin_ctz(kColumnsPerMember);
  const Grid grid = Grid::of_threads(num_chunks << columns_shift, kThreads);
  return launch(upper_chunks_kernel, grid, stream, args, level, columns_shift);
}

}  // namespace

extern "C" cudaError_t serrate_sum_chunks(const ChunksArgs& args, cudaStream_t stream) {
  for (uint32_t level = 0; level < args.runs.num_levels; ++level) {
    if (const cudaError_t failure = sum_level(args, level, stream)) return failure;
  }
  return cudaSuccess;
}

}  // namespace serrate::embedding
