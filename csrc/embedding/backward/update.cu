// Gives each row that was looked up the sum of its gradients, and one update by the optimizer.
//
// The entries arrive in runs, and `chunks.cu` has summed the insides of the long ones. A block owns
// the runs that begin in its tile of entries. It locates their rows, one run per thread, into
// shared memory. Then its teams, sized to the widest of those rows, take a run each. So a row has
// one writer, and is read and written once.
//
// Teams need one format to keep in step, so a cache unlike its tables gets a launch of its own.
//
// Where most ids differ, the rows' bytes limit the speed. Where few do, instructions and the L2
// cache's rate do, because every entry reads its bag's gradient. Results repeat bit for bit.

#include "embedding/backward/optimizers.cuh"
#include "embedding/backward/tile.cuh"
#include "embedding/cache/rows.cuh"

namespace serrate::embedding {

struct UpdateArgs {  // [rust]
  RunSums runs;
  TableList tables;
  Buffers parts[kNumParts];
  CachedEntries cache;
  Indices run_starts;  // With these, the weights' buffer has a row for each run in turn.
  float* squares;  // With these, no row changes. A run's first gets its gradient's squared norm.
  int64_t* flag;   // Unless it is null, it is set if a row finds no room in its buffer.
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

// The rows of a tile's runs. This lives in shared memory.
template <class Optimizer>
struct TileRows {
  static constexpr int kRowwisePart = Optimizer::kExtent1 == Extent::kPerRow   ? kMomentum1
                                      : Optimizer::kExtent2 == Extent::kPerRow ? kMomentum2
                                                                               : -1;
  alignas(16) Step step;
  alignas(16) uint8_t* addresses[kMaxTileSize][Optimizer::kNumParts];
  Noise noises[kMaxTileSize];
  // A state with one value for each row is read and written for the whole tile at once. Its values
  // share sectors, which would otherwise cross from memory once for each.
  float rowwise_states[kRowwisePart < 0 ? 1 : kMaxTileSize];

  // Returns the row's width, or zero if there is none. One of another format is another launch's.
  __device__ uint32_t locate(const UpdateArgs& args, Format format, uint32_t run, uint32_t start) {
    const int64_t key = args.runs.entries.keys[start];
    if (key == args.tables.no_key) return 0;
    const int32_t location = args.cache.location_at(start);
    const Table& descriptor = args.tables.table_of(key);
    Table table = descriptor;
    if constexpr (std::is_same_v<Optimizer, Measure>) {
      addresses[run][kRowwisePart] = reinterpret_cast<uint8_t*>(args.squares + start);
      rowwise_states[run] = 0;
      return table.dim();
    }
    uint64_t row = key - table.first_key;
    if (args.run_starts.size > 0) {
      row = SegmentRange::all(args.run_starts).find(start, args.run_starts);
      table.parts[kWeights].start = 0;
    }
    bool has_room = true;
#pragma unroll
    for (int part = 0; part < Optimizer::kNumParts; ++part) {
      addresses[run][part] =
          args.cache.locate(part, location, args.parts[part], table.parts[part], row);
      has_room &= addresses[run][part] != nullptr;
    }
    if (!has_room && args.flag) *args.flag = 1;
    if (!has_room || args.cache.weights_format(location, table) != format) return 0;
    if constexpr (kRowwisePart >= 0) rowwise_states[run] = __ldcg(in_memory(run, kRowwisePart));
    if (args.seed) {
      noises[run] =
          Noise::for_row(__ldg(args.seed), &descriptor - args.tables.tables, key - table.first_key);
    }
    return table.dim();
  }

  __device__ float* state(uint32_t run, int part) {
    if (part >= Optimizer::kNumParts) return nullptr;
    return part == kRowwisePart ? &rowwise_states[run] : in_memory(run, part);
  }

  // The whole block calls this, once it has updated its rows.
  __device__ void store_rowwise_states(const Tile& tile) {
    if constexpr (kRowwisePart >= 0) {
      __syncthreads();
      for (uint32_t run = threadIdx.x; run < tile.num_runs; run += blockDim.x) {
        if (tile.dims[run] > 0) __stcg(in_memory(run, kRowwisePart), rowwise_states[run]);
      }
    }
  }

  // The weights travel to the L2 cache, and hold no registers meanwhile.
  __device__ void prefetch(uint32_t run, uint32_t dim, Team team, Format format) const {
    const uint32_t column = team.member() * kColumnsPerMember;
    if (column < dim) serrate::prefetch(addresses[run][kWeights] + (column << size_shift(format)));
  }

 private:
  __device__ float* in_memory(uint32_t run, int part) const {
    return reinterpret_cast<float*>(addresses[run][part]);
  }
};

// A run's first entry is added last, so that it is in flight together with the row itself. Most
// runs have no other, and wait for memory only once.
template <class Optimizer, int N>
__device__ void update_row(const UpdateArgs& args, TileRows<Optimizer>& rows, uint32_t run,
                           Format format, Slice<N> slice, GradientSource first_entry,
                           Eight<float> sums, float limit) {
  constexpr bool kWritesRow = !std::is_same_v<Optimizer, Measure>;
  constexpr bool kReadsRow = kWritesRow && !std::is_same_v<Optimizer, KeepGradient>;
  TeamRow<N> row = {slice};
  StoredWeights stored;
  if (kReadsRow) stored = row.fetch_weights(format, rows.addresses[run][kWeights]);
  row.template load_state<Optimizer::kExtent1, &Element::momentum1>(rows.state(run, kMomentum1));
  row.template load_state<Optimizer::kExtent2, &Element::momentum2>(rows.state(run, kMomentum2));
  args.runs.add_entry(slice, first_entry, limit, sums);
#pragma unroll
  for (int i = 0; i < kColumnsPerMember; ++i) row.elements[i].gradient = sums.at[i];

  if (kReadsRow) row.decode_weights(format, stored);
  Optimizer::update(row, Step{rows.step});
  __syncwarp();  // All have read what only the team's leader writes.
  row.template store_state<Optimizer::kExtent1, &Element::momentum1>(rows.state(run, kMomentum1));
  row.template store_state<Optimizer::kExtent2, &Element::momentum2>(rows.state(run, kMomentum2));
  if (!kWritesRow) return;
  row.store_weights(format, rows.addresses[run][kWeights], args.seed ? &rows.noises[run] : nullptr);
}

// Instructions limit the update, so the usual formats get copies of it without a branch on those.
template <int N, class Function>
__device__ void with_usual_formats(Format format, Function function) {
  if (N > 1 && format == Format::kF32) return function(Format::kF32);
  if (N > 1 && format == Format::kF16) return function(Format::kF16);
  if (N > 1) __builtin_assume(format != Format::kF32 && format != Format::kF16);
  function(format);
}

template <int N, class Optimizer>
__global__ __launch_bounds__(kMaxTeamSize) void update_kernel(
    const __grid_constant__ UpdateArgs args, const Format format) {
  __shared__ Tile tile;
  __shared__ TileRows<Optimizer> rows;
  extern __shared__ GradientSource staged[];
  const RunSums& runs = args.runs;
  if (threadIdx.x == blockDim.x - 1 && runs.gradient.step) rows.step = *runs.gradient.step;
  if (threadIdx.x < kWarpSize) tile.find_runs(runs.entries.keys, args.tile_size);
  __syncthreads();
  tile.stage(runs, staged);
  tile.enlist([&](uint32_t run) { return rows.locate(args, format, run, tile.starts[run]); });
  __syncthreads();

  const float limit = runs.gradient.limit();
  const Team team = Team::for_width(uniform(tile.max_dim));
  const auto update = [&](uint32_t run, uint32_t dim, Format known, const Eight<float>& sums) {
    const GradientSource first_entry = staged[tile.starts[run] - tile.starts[0]];
    update_row(args, rows, run, known, Slice<N>{team, dim}, first_entry, sums, limit);
  };
  with_usual_formats<N>(format, [&](Format known) {
    tile.for_each_single(team, [&](uint32_t run, uint32_t dim, uint32_t next) {
      if (args.prefetches && next != run) rows.prefetch(next, tile.dims[next], team, known);
      update(run, dim, known, {});
    });
  });
  tile.for_each_multiple(team, [&](uint32_t run, uint32_t dim, Crew crew) {
    if (args.prefetches) rows.prefetch(run, dim, team, format);
    const auto sums = tile.sum_rest(runs, staged, run, crew, Slice<N>{team, dim}, limit);
    with_usual_formats<N>(
        format, [&](Format known) { update(run, crew.rank() == 0 ? dim : 0, known, sums); });
  });
  rows.store_rowwise_states(tile);
}

}  // namespace

extern "C" cudaError_t serrate_update(const UpdateArgs& args, cudaStream_t stream) {
  if (args.tile_size > kMaxTileSize) return cudaErrorInvalidValue;
  const Grid tiles = {ceil_div(args.runs.entries.keys.size, args.tile_size), int(args.num_threads),
                      Tile::max_staged(args.runs, args.tile_size) * sizeof(GradientSource)};
  const auto launch_for = [&](auto optimizer, Format format) {
    using Optimizer = decltype(optimizer);
    const auto kernel =
        args.vector_width == 4 ? update_kernel<4, Optimizer> : update_kernel<1, Optimizer>;
    return launch(kernel, tiles, stream, args, format);
  };
  if (args.squares) return launch_for(Measure{}, args.format);
  return with_optimizer(args.optimizer, [&](auto optimizer) {
    const bool has_its_states =
        args.states[0] == optimizer.kExtent1 && args.states[1] == optimizer.kExtent2;
    if (!has_its_states) return cudaErrorInvalidValue;
    const auto status = launch_for(optimizer, args.format);
    if (status || !args.cache.differ_from(args.format)) return status;
    return launch_for(optimizer, args.cache.parts[kWeights].format);
  });
}

}  // namespace serrate::embedding
