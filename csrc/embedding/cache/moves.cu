// Moves rows between the cache and their tables. A team owns a row.
//
// The bus limits the speed, and each miss of its address translation stalls both directions. So
// the rows that leave and those that arrive cross in one sweep, by rising address. That parts the
// two rows of a location, so the one that leaves is set aside first. No row does both in one sweep.

#include <algorithm>

#include "embedding/backward/row.cuh"

namespace serrate::embedding {

// The weights of all cached tables, or one of their states.
struct CachedPart {
  Indices features;  // per row
  Indices first_rows;
  Indices dim_offsets;
  Indices starts;  // per feature, in elements of `tables`
  Storage tables;
  Storage cache;         // [locations, width]
  const uint64_t* seed;  // or null, to round to the nearest on the way back
  uint32_t width;
};

struct WriteBackArgs {
  CachedPart part;
  Indices rows;  // per location
};

// In an exchange a row arrives at a location, and another may leave it.
struct ExchangeArgs {
  CachedPart part;
  Indices locations;         // per exchange
  Indices rows;              // ascending, and then only kNoRow
  const uint32_t* origins;   // per row: its exchange, plus their number if it leaves
  Storage aside;             // [the first exchanges, width]
  unsigned long long* next;  // the first of `rows` that no block has taken
};

static_assert(sizeof(WriteBackArgs) == 256 && sizeof(ExchangeArgs) == 344);

namespace {

constexpr int kThreads = 128;
// Half of a large GPU, so that a training step on another stream goes on.
constexpr int64_t kMaxThreads = 1 << 17;
// Twice what fills the bus of an H100.
constexpr int64_t kMaxSweepThreads = 1 << 14;

// Where a row is.
struct Spot {
  uint8_t* address;
  uint32_t dim;  // zero for none
  Format format;

  __device__ static Spot in(const Storage& storage, uint64_t start, uint64_t index, uint32_t dim) {
    uint8_t* address = storage.locate({kDevice, start}, index, dim);
    return {address, address ? dim : 0, storage.format};
  }

  __device__ Spot only_if(bool is_wanted) const { return {address, is_wanted ? dim : 0, format}; }

  __device__ uint32_t alignment() const {
    return dim == 0 ? 0 : reinterpret_cast<uintptr_t>(address) >> size_shift(format) | dim;
  }
};

// None for a row that would leave its buffer or not fit the cache.
__device__ Spot home_of(const CachedPart& part, uint64_t row) {
  const Spot none = {nullptr, 0, part.tables.format};
  if (row >= part.features.size) return none;
  const uint64_t feature = part.features[row];
  if (feature >= part.starts.size) return none;
  const uint64_t dim = uint64_t(part.dim_offsets[feature + 1]) - part.dim_offsets[feature];
  const uint64_t start = part.starts[feature], index = row - part.first_rows[feature];
  if (dim > part.width || start > part.tables.device.size || index > row) return none;
  return Spot::in(part.tables, start, index, dim);
}

// The whole warp calls this, with the same formats. A team larger than a warp is a whole block, so
// what a warp agrees on, its team does. A row that comes from nowhere is zeros.
__device__ __noinline__ void copy_row(Team team, Spot from, Spot to, const Noise* noise = nullptr) {
  if (!__any_sync(kWholeWarp, to.dim)) return;
  const auto copy = [&](auto row) {
    row.slice = {team, min(from.dim, to.dim)};
    row.load_weights(from.format, from.address);
    row.slice.dim = to.dim;
    row.store_weights(to.format, to.address, noise);
  };
  const bool is_aligned = __all_sync(kWholeWarp, (from.alignment() | to.alignment()) % 4 == 0);
  is_aligned ? copy(Row<4>{}) : copy(Row<1>{});
}

__device__ void write_home(const CachedPart& part, Team team, Spot from, int64_t row) {
  const Noise noise = Noise::for_row(part.seed ? __ldg(part.seed) : 0, row);
  copy_row(team, from, home_of(part, from.dim ? row : kNoRow), part.seed ? &noise : nullptr);
}

// A row's part in an exchange.
struct Crossing {
  int64_t row;
  bool arrives;
  bool leaves;
  Spot cached;
  Spot aside;

  __device__ static Crossing at(const ExchangeArgs& args, int64_t index) {
    const int64_t row = index < args.rows.size ? args.rows[index] : kNoRow;
    const bool exists = row != kNoRow,
               leaves = exists && args.origins[index] >= args.locations.size;
    const int64_t exchange = exists ? args.origins[index] - (leaves ? args.locations.size : 0) : 0;
    const uint32_t width = args.part.width;
    return {row, exists && !leaves, leaves,
            Spot::in(args.part.cache, 0, exists ? args.locations[exchange] : 0, width),
            Spot::in(args.aside, 0, exchange, width).only_if(leaves)};
  }
};

__device__ int64_t teams_in_grid(Team team) {
  return int64_t{gridDim.x} * blockDim.x >> team.shift;
}

__global__ __launch_bounds__(kMaxTeamSize) void write_back_kernel(
    const __grid_constant__ WriteBackArgs args, const Team team) {
  for (int64_t location = thread_in_grid() >> team.shift;
       __any_sync(kWholeWarp, location < args.rows.size); location += teams_in_grid(team)) {
    const int64_t row = location < args.rows.size ? args.rows[location] : kNoRow;
    write_home(args.part, team, Spot::in(args.part.cache, 0, location, args.part.width), row);
  }
}

// A row that finds no room aside goes home at once.
__global__ __launch_bounds__(kMaxTeamSize) void set_aside_kernel(
    const __grid_constant__ ExchangeArgs args, const Team team) {
  if (thread_in_grid() == 0) *args.next = 0;
  for (int64_t index = thread_in_grid() >> team.shift;; index += teams_in_grid(team)) {
    const auto [row, arrives, leaves, cached, aside] = Crossing::at(args, index);
    if (!__any_sync(kWholeWarp, arrives || leaves)) return;
    copy_row(team, cached, aside);
    write_home(args.part, team, cached.only_if(leaves && !aside.dim), row);
  }
}

// Blocks take rows from a counter, since with fixed shares they would drift apart.
__global__ __launch_bounds__(kMaxTeamSize) void sweep_kernel(
    const __grid_constant__ ExchangeArgs args, const Team team) {
  __shared__ int64_t first;
  while (true) {
    if (threadIdx.x == 0) first = atomicAdd(args.next, blockDim.x >> team.shift);
    __syncthreads();
    auto [row, arrives, leaves, cached, aside] =
        Crossing::at(args, first + (threadIdx.x >> team.shift));
    if (!__syncthreads_or(arrives || leaves)) return;

    // Nothing waits for this write, so it crosses while the read below does.
    write_home(args.part, team, aside, row);
    const Spot home = home_of(args.part, arrives ? row : kNoRow);
    if (home.dim) cached.dim = home.dim;
    copy_row(team, home, cached.only_if(arrives));
  }
}

Grid grid_for(int64_t num_rows, Team team, int64_t max_threads) {
  const int threads_per_block = team.size() > kWarpSize ? team.size() : kThreads;
  return Grid::of_threads(std::min(num_rows << team.shift, max_threads), threads_per_block);
}

}  // namespace

extern "C" cudaError_t serrate_cache_write_back(const WriteBackArgs& args, cudaStream_t stream) {
  const Team team = Team::for_width(args.part.width);
  return launch(write_back_kernel, grid_for(args.rows.size, team, kMaxThreads), stream, args, team);
}

extern "C" cudaError_t serrate_cache_exchange(const ExchangeArgs& args, cudaStream_t stream) {
  const Team team = Team::for_width(args.part.width);
  const Grid grid = grid_for(args.rows.size, team, kMaxThreads);
  if (const auto status = launch(set_aside_kernel, grid, stream, args, team)) return status;
  return launch(sweep_kernel, grid_for(args.rows.size, team, kMaxSweepThreads), stream, args, team);
}

}  // namespace serrate::embedding
