// Moves rows between the cache and their tables, each with the optimizer's states that are cached.
//
// A team owns a move: it writes back the row that leaves a location, and then fetches the one that
// arrives. Nothing waits for a write to the host, so both directions of the bus work at once. No
// row both leaves and arrives in one launch. The bus limits the speed.

#include <algorithm>

#include "embedding/backward/row.cuh"

namespace serrate::embedding {

// The weights of all cached tables, or one of their states.
struct CachedPart {
  Storage tables;
  Indices starts;  // per feature, in elements of `tables`
  Storage cache;   // [locations, width]
};

struct MovesArgs {
  Indices locations;  // per move, which does nothing with kCacheMiss; or none, for all in turn
  Indices leaving;    // per move: a row, or a negative number
  Indices arriving;   // likewise, or none
  Indices num_moves;  // one entry; or none, for all
  Indices features;   // per row
  Indices first_rows;
  Indices dim_offsets;
  CachedPart parts[kNumParts];
  const uint64_t* seed;  // or null, to round to the nearest on the way back
  uint32_t num_parts;
  uint32_t width;
};

static_assert(sizeof(MovesArgs) == 576);

namespace {

constexpr int kThreads = 128;
// Several times the rows that the bus has in flight. More would only keep a training step on
// another stream off the GPU.
constexpr int64_t kMaxThreads = 1 << 16;

// A row in its table.
struct Home {
  uint8_t* address;
  uint32_t dim;  // zero for no row, and for one that would leave its buffer or not fit the cache

  __device__ static Home of(const MovesArgs& args, const CachedPart& part, uint64_t row) {
    if (row >= args.features.size) return {};
    const uint64_t feature = args.features[row];
    if (feature >= part.starts.size) return {};
    const uint64_t dim = uint64_t(args.dim_offsets[feature + 1]) - args.dim_offsets[feature];
    const uint64_t start = part.starts[feature], index = row - args.first_rows[feature];
    if (dim > args.width || start > part.tables.device.size || index > row) return {};
    uint8_t* address = part.tables.locate({kDevice, start}, index, dim);
    return {address, address ? uint32_t(dim) : 0};
  }

  __device__ uint32_t alignment(Format format) const {
    return reinterpret_cast<uintptr_t>(address) >> size_shift(format) | dim;
  }
};

// A member has the same columns of both rows, so it overwrites only what it has read itself.
template <int N>
__device__ void exchange(const CachedPart& part, Team team, uint8_t* cached, Home leaving,
                         Home arriving, uint32_t num_written, const Noise* noise) {
  if (__any_sync(kWholeWarp, leaving.dim)) {
    Row<N> row = {{team, leaving.dim}};
    row.load_weights(part.cache.format, cached);
    row.store_weights(part.tables.format, leaving.address, noise);
  }
  Row<N> row = {{team, arriving.dim}};
  row.load_weights(part.tables.format, arriving.address);
  row.slice.dim = num_written;
  row.store_weights(part.cache.format, cached, nullptr);
}

// A team larger than a warp is a whole block, so what a warp agrees on, its team does.
__global__ __launch_bounds__(kMaxTeamSize) void moves_kernel(const __grid_constant__ MovesArgs args,
                                                             const Team team) {
  const int64_t num_moves = args.num_moves.size > 0 ? args.num_moves[0] : args.leaving.size;
  const int64_t num_teams = int64_t{gridDim.x} * blockDim.x >> team.shift;
  for (int64_t move = thread_in_grid() >> team.shift; __any_sync(kWholeWarp, move < num_moves);
       move += num_teams) {
    int64_t location = kCacheMiss, leaves = kNoRow, arrives = kNoRow;
    if (move < num_moves) location = args.locations.size > 0 ? args.locations[move] : move;
    if (location != kCacheMiss) leaves = args.leaving[move];
    if (location != kCacheMiss && args.arriving.size > 0) arrives = args.arriving[move];
    if (!__any_sync(kWholeWarp, leaves >= 0 || arrives >= 0)) continue;

    const Noise noise = Noise::for_row(args.seed ? __ldg(args.seed) : 0, leaves);
#pragma unroll 1
    for (uint32_t number = 0; number < args.num_parts; ++number) {
      const CachedPart& part = args.parts[number];
      const Home leaving = Home::of(args, part, leaves), arriving = Home::of(args, part, arrives);
      const uint64_t index = max(location, int64_t{0});
      const Home cached = {part.cache.locate({kDevice, 0}, index, args.width), args.width};
      // A row without a home is zeros, as it is to a lookup.
      const uint32_t num_written = arrives >= 0 && arriving.dim == 0 ? args.width : arriving.dim;
      const uint32_t alignment = leaving.alignment(part.tables.format) |
                                 arriving.alignment(part.tables.format) |
                                 cached.alignment(part.cache.format);
      const Noise* wanted = args.seed ? &noise : nullptr;
      if (__all_sync(kWholeWarp, alignment % 4 == 0)) {
        exchange<4>(part, team, cached.address, leaving, arriving, num_written, wanted);
      } else {
        exchange<1>(part, team, cached.address, leaving, arriving, num_written, wanted);
      }
    }
  }
}

}  // namespace

extern "C" cudaError_t serrate_cache_moves(const MovesArgs& args, cudaStream_t stream) {
  const Team team = Team::for_width(args.width);
  const int64_t num_threads = std::min(args.leaving.size << team.shift, kMaxThreads);
  const Grid grid = Grid::of_threads(num_threads, team.size() > kWarpSize ? team.size() : kThreads);
  return launch(moves_kernel, grid, stream, args, team);
}

}  // namespace serrate::embedding
