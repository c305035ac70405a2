// Gives each row that was looked up the sum of its gradients, and one update by the optimizer.
//
// The entries arrive sorted by row. First a launch for each level of `sums.cuh` sums its chunks.
// In `update_kernel` a block owns the runs that begin in its tile of entries. It locates their
// rows, one run per thread, into shared memory. Then its teams, sized to the widest of those rows,
// take a run each. So a row has one writer, and is read and written once.
//
// Teams need one format to keep in step, so a cache unlike its tables gets a launch of its own.
//
// Where most ids differ, the rows' bytes limit the speed. Where few do, instructions and the L2
// cache's rate do, because every entry reads its bag's gradient. Results repeat bit for bit.

#include <algorithm>

#include "embedding/backward/optimizers.cuh"
#include "embedding/backward/sums.cuh"
#include "embedding/cache/rows.cuh"

namespace serrate::embedding {

struct UpdateArgs {  // [rust]
  RunSums runs;
  TableList tables;
  Buffers parts[kNumParts];
  CachedEntries cache;
  Indices run_starts;     // With these, the weights' buffer has a row for each run in turn.
  int64_t* flag;          // Unless it is null, it is set if a row finds no room in its buffer.
  const uint64_t* seed;   // Without a seed, rows are rounded to the nearest.
  uint32_t tile_size;     // It is at most kMaxTileSize.
  uint32_t num_threads;   // It is a power of two, and at least a team for the widest row.
  uint32_t vector_width;  // It is 4 if that divides every width and address, and else 1.
  Format format;          // This is the tables' format.
  OptimType optimizer;
  Extent states[2];  // The launcher refuses any but the optimizer's.
  bool prefetches;
};

namespace {

constexpr int kChunkThreads = 128;

template <int N>
__global__ __launch_bounds__(kMaxTeamSize) void chunks_kernel(
    const __grid_constant__ UpdateArgs args, const Team team) {
  constexpr int kRowsInFlight = N == 1 ? 1 : 4;
  const RunSums& runs = args.runs;
  const uint32_t chunk = thread_in_grid() >> team.shift;
  const int64_t key = runs.key_of(0, chunk, args.tables.no_key);
  if (key == args.tables.no_key) return;

  const Slice<N> slice = {team, args.tables.table_of(key).dim()};
  const Chunk entries = {chunk << runs.chunk_shift, 1u << runs.chunk_shift};
  Eight<float> sums = {};
  runs.add_entries<kRowsInFlight>(slice, entries, runs.gradient.limit(), sums);
  slice.write(runs.sum_of(0, chunk), [&](int i) { return sums.at[i]; });
}

// Only latency counts on the upper levels, so a thread takes one column and loads it all at once.
__global__ __launch_bounds__(kChunkThreads) void upper_chunks_kernel(
    const __grid_constant__ UpdateArgs args, const uint32_t level, const uint32_t columns_shift) {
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

__device__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The runs that begin in a block's tile, and after them one without a row.
struct Tile {
  alignas(16) Step step;
  uint8_t* addresses[kMaxTileSize + 1][kNumParts];
  Noise noises[kMaxTileSize + 1];
  uint32_t starts[kMaxTileSize + 1];
  uint16_t dims[kMaxTileSize + 1];  // It is zero for a run without a row.
  uint32_t num_runs;
  uint32_t max_dim;

  // One warp calls this.
  __device__ void find_runs(const Indices& keys, uint32_t tile_size) {
    constexpr int kGroups = kMaxTileSize / kWarpSize;
    const uint32_t lane = threadIdx.x, size = keys.size;
    const uint32_t first = blockIdx.x * tile_size, end = min(first + tile_size, size);
    const auto is_start = [&](uint32_t position) {
      const int64_t key = keys[min(position, size - 1)], before = keys[min(position - 1, size - 1)];
      return (position == 0) | (position >= size) | (key != before);
    };
    bool are_starts[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      are_starts[i] = is_start(min(first + i * kWarpSize + lane, end));
    const uint32_t starts_after = __ballot_sync(kWholeWarp, is_start(end + lane));

    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const uint32_t position = first + i * kWarpSize + lane;
      const uint32_t lanes = __ballot_sync(kWholeWarp, are_starts[i] && position < end);
      if (lanes >> lane & 1) starts[count + __popc(lanes & ((1u << lane) - 1))] = position;
      count += __popc(lanes);
    }
    const bool ends_far_away = count > 0 && !starts_after;
    const uint32_t last_end =
        ends_far_away ? find_as_warp(keys[end], keys) + 1 : end + __ffs(starts_after) - 1;
    if (lane == 0) starts[count] = last_end, dims[count] = 0, num_runs = count, max_dim = 0;
  }

  // A row of another format is left to another launch.
  template <class Optimizer>
  __device__ void locate(const UpdateArgs& args, Format format, uint32_t run) {
    dims[run] = 0;
    const int64_t key = args.runs.entries.keys[starts[run]];
    if (key == args.tables.no_key) return;
    const int32_t location = args.cache.location_at(starts[run]);
    Table table = args.tables.table_of(key);
    uint64_t row = key - table.first_key;
    if (args.run_starts.size > 0) {
      row = SegmentRange::all(args.run_starts).find(starts[run], args.run_starts);
      table.parts[kWeights].start = 0;
    }
    constexpr Extent kExtents[] = {Extent::kPerColumn, Optimizer::kExtent1, Optimizer::kExtent2};
    bool has_room = true;
#pragma unroll
    for (int part = 0; part < kNumParts; ++part) {
      if (kExtents[part] == Extent::kNone) continue;
      uint8_t* address = addresses[run][part] =
          args.cache.locate(part, location, args.parts[part], table.parts[part], row);
      has_room &= address != nullptr;
      if (kExtents[part] == Extent::kPerRow && args.prefetches && address) prefetch(address);
    }
    if (args.seed) noises[run] = Noise::for_row(__ldg(args.seed), key);
    if (has_room && args.cache.weights_format(location, table) == format) dims[run] = table.dim();
    if (!has_room && args.flag) *args.flag = 1;
  }
};

// The whole block calls this. A team without a row only keeps the others company.
template <int N, class Optimizer>
__device__ void update_row(const UpdateArgs& args, const Tile& tile, Format format, Team team,
                           uint32_t run, float limit) {
  constexpr int kRowsInFlight = N == 1 ? 1 : 3;  // More would spill registers.
  const Slice<N> slice = {team, tile.dims[run]};
  uint8_t* const* addresses = tile.addresses[run];
  // The weights travel to the L2 cache during the sum, and hold no registers meanwhile.
  if (const uint32_t column = team.member() * kColumnsPerMember;
      args.prefetches && column < slice.dim) {
    prefetch(addresses[kWeights] + (column << size_shift(format)));
  }
  const uint32_t start = tile.starts[run], end = slice.dim > 0 ? tile.starts[run + 1] : start;
  const auto sums = args.runs.sum_run<kRowsInFlight>(slice, start, end, limit);

  TeamRow<N> row = {slice};
#pragma unroll
  for (int i = 0; i < kColumnsPerMember; ++i) row.elements[i].gradient = sums.at[i];
  if constexpr (std::is_same_v<Optimizer, KeepGradient>) {
    row.each([](Element& e) { e.weight = e.gradient; });
  } else {
    row.template load_state<Optimizer::kExtent1, &Element::momentum1>(addresses[kMomentum1]);
    row.template load_state<Optimizer::kExtent2, &Element::momentum2>(addresses[kMomentum2]);
    row.load_weights(format, addresses[kWeights]);
    Optimizer::update(row, Step{tile.step});
    __syncwarp();  // All have read what only the team's leader writes.
    row.template store_state<Optimizer::kExtent1, &Element::momentum1>(addresses[kMomentum1]);
    row.template store_state<Optimizer::kExtent2, &Element::momentum2>(addresses[kMomentum2]);
  }
  row.store_weights(format, addresses[kWeights], args.seed ? &tile.noises[run] : nullptr);
}

template <int N, class Optimizer>
__global__ __launch_bounds__(kMaxTeamSize) void update_kernel(
    const __grid_constant__ UpdateArgs args, const Format format) {
  __shared__ Tile tile;
  const OutputGradient& gradient = args.runs.gradient;
  if (threadIdx.x == blockDim.x - 1 && gradient.step) tile.step = *gradient.step;
  if (threadIdx.x < kWarpSize) tile.find_runs(args.runs.entries.keys, args.tile_size);
  __syncthreads();
  uint32_t max_dim = 0;
#pragma unroll 1
  for (uint32_t run = threadIdx.x; run < tile.num_runs; run += blockDim.x) {
    tile.locate<Optimizer>(args, format, run);
    max_dim = max(max_dim, uint32_t{tile.dims[run]});
  }
  if (max_dim > 0) atomicMax(&tile.max_dim, max_dim);
  __syncthreads();

  // The maximum tells the compiler that all lanes agree, which spares them many instructions.
  const Team team = Team::for_width(max_in_warp(tile.max_dim));
  const uint32_t num_runs = max_in_warp(tile.num_runs);
  const uint32_t num_teams = blockDim.x >> team.shift, number = threadIdx.x >> team.shift;
  const float limit = gradient.limit();
#pragma unroll 1
  for (uint32_t first = 0; first < num_runs; first += num_teams) {
    update_row<N, Optimizer>(args, tile, format, team, min(first + number, num_runs), limit);
  }
}

template <int N>
cudaError_t sum_chunks(const UpdateArgs& args, uint32_t level, cudaStream_t stream) {
  const Team team = Team::for_width(args.runs.stride);
  const int64_t num_chunks = args.runs.num_chunks(level);
  if (level == 0) {
    const int num_threads = std::max<int>(team.size(), kChunkThreads);
    const Grid grid = Grid::of_threads(num_chunks << team.shift, num_threads);
    return launch(chunks_kernel<N>, grid, stream, args, team);
  }
  const uint32_t columns_shift = team.shift + __builtin_ctz(kColumnsPerMember);
  const Grid grid = Grid::of_threads(num_chunks << columns_shift, kChunkThreads);
  return launch(upper_chunks_kernel, grid, stream, args, level, columns_shift);
}

template <int N>
cudaError_t update(const UpdateArgs& args, cudaStream_t stream) {
  for (uint32_t level = 0; level < args.runs.num_levels; ++level) {
    if (const auto failure = sum_chunks<N>(args, level, stream)) return failure;
  }
  const int64_t num_entries = args.runs.entries.keys.size;
  const Grid tiles = {ceil_div(num_entries, args.tile_size), int(args.num_threads)};
  return with_optimizer(args.optimizer, [&](auto optimizer) {
    const bool has_its_states =
        args.states[0] == optimizer.kExtent1 && args.states[1] == optimizer.kExtent2;
    if (!has_its_states) return cudaErrorInvalidValue;
    const auto update_rows_in = [&](Format format) {
      return launch(update_kernel<N, decltype(optimizer)>, tiles, stream, args, format);
    };
    const auto status = update_rows_in(args.format);
    if (status || !args.cache.differ_from(args.format)) return status;
    return update_rows_in(args.cache.parts[kWeights].format);
  });
}

}  // namespace

extern "C" cudaError_t serrate_update(const UpdateArgs& args, cudaStream_t stream) {
  if (args.tile_size > kMaxTileSize) return cudaErrorInvalidValue;
  return args.vector_width == 4 ? update<4>(args, stream) : update<1>(args, stream);
}

}  // namespace serrate::embedding
