// Moves rows between the cache and their tables. A team owns a row.
//
// The bus limits the speed, and each miss of its address translation stalls both directions. So
// the rows that leave and those that arrive cross in one sweep, by rising address. That separates
// a location's two rows, so the one that leaves is set aside first. No row does both in one sweep.

#include <algorithm>

#include "common/indices.cuh"
#include "embedding/batch/rows.cuh"
#include "embedding/tables/team_row.cuh"

namespace serrate::embedding {

// One part of all cached tables, as FBGEMM's tensors describe it.
struct CachedPart {  // [rust]
  Indices features;  // Each row has a feature of its table.
  Indices first_rows;
  Indices dim_offsets;
  Indices starts;  // Each feature's table begins this many elements into the buffer.
  Buffer tables;
  RowSlots cache;
  const uint64_t* seed;  // Without a seed, rows are rounded to the nearest on the way back.
  Format format;         // This is the tables' format.
};

struct WriteBackArgs {  // [rust]
  CachedPart part;
  Indices rows;  // Each location has one.
  int64_t max_threads;
};

// In an exchange a row arrives at a location, and another may leave it.
struct ExchangeArgs {  // [rust]
  CachedPart part;
  Indices locations;         // Each exchange has one.
  Indices rows;              // They ascend, and only kNoRow follows them.
  const uint32_t* origins;   // Each row's exchange, plus the number of exchanges if it leaves.
  RowSlots aside;            // The first exchanges have a slot here for the row that leaves.
  unsigned long long* next;  // This is the first of `rows` that no block has taken.
  int64_t max_threads;
};

namespace {

constexpr int kThreads = 128;
// This is twice the number of threads that fill the bus of an H100.
constexpr int64_t kMaxSweepThreads = 1 << 14;

// A row in memory, to be copied from or to.
struct RowRef {
  uint8_t* address;
  uint32_t dim;  // It is zero for no row.
  Format format;

  __device__ static RowRef in(const RowSlots& slots, uint64_t slot) {
    uint8_t* address = slots.locate(slot, slots.width);
    return {address, address ? uint32_t(slots.width) : 0, slots.format};
  }

  __device__ RowRef only_if(bool is_wanted) const { return {address, is_wanted ? dim : 0, format}; }

  __device__ uint32_t alignment() const {
    return dim == 0 ? 0 : reinterpret_cast<uintptr_t>(address) >> size_shift(format) | dim;
  }
};

// Finds a row in its table, unless it would leave its buffer or not fit the cache.
__device__ RowRef in_table(const CachedPart& part, uint64_t row) {
  const RowRef none = {nullptr, 0, part.format};
  if (row >= part.features.size) return none;
  const uint64_t feature = part.features[row];
  if (feature >= part.starts.size) return none;
  const uint64_t dim = uint64_t(part.dim_offsets[feature + 1]) - part.dim_offsets[feature];
  const uint64_t start = part.starts[feature], index = row - part.first_rows[feature];
  const int shift = size_shift(part.format);
  if (dim > part.cache.width || start > part.tables.num_bytes >> shift || index > row) return none;
  const Region region = {start << shift, uint32_t(row_bytes_of(part.format, dim))};
  uint8_t* address = Buffers{part.tables}.locate(region, index);
  return {address, address ? uint32_t(dim) : 0, part.format};
}

// The whole warp calls this, with the same formats. A team larger than a warp is a whole block, so
// what a warp agrees on, its team does. A row that comes from nowhere is zeros.
__device__ __noinline__ void copy_row(Team team, RowRef from, RowRef to,
                                      const Noise* noise = nullptr) {
  if (!__any_sync(kWholeWarp, to.dim)) return;
  const auto copy = [&](auto row) {
    row.slice = {team, min(from.dim, to.dim)};
    row.load_weights(from.format, from.address);
    row.slice.dim = to.dim;
    row.store_weights(to.format, to.address, noise);
  };
  const bool is_aligned = __all_sync(kWholeWarp, (from.alignment() | to.alignment()) % 4 == 0);
  is_aligned ? copy(TeamRow<4>{}) : copy(TeamRow<1>{});
}

__device__ void write_to_table(const CachedPart& part, Team team, RowRef from, int64_t row) {
  const Noise noise = Noise::for_row(part.seed ? __ldg(part.seed) : 0, row);
  copy_row(team, from, in_table(part, from.dim ? row : kNoRow), part.seed ? &noise : nullptr);
}

// What one row does in its exchange.
struct Crossing {
  int64_t row;
  bool arrives;
  bool leaves;
  RowRef cached;
  RowRef aside;

  __device__ static Crossing at(const ExchangeArgs& args, int64_t index) {
    const int64_t row = index < args.rows.size ? args.rows[index] : kNoRow;
    const bool exists = row != kNoRow,
               leaves = exists && args.origins[index] >= args.locations.size;
    const int64_t exchange = exists ? args.origins[index] - (leaves ? args.locations.size : 0) : 0;
    return {row, exists && !leaves, leaves,
            RowRef::in(args.part.cache, exists ? args.locations[exchange] : 0),
            RowRef::in(args.aside, exchange).only_if(leaves)};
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
    write_to_table(args.part, team, RowRef::in(args.part.cache, location), row);
  }
}

// A row that finds no slot aside goes back to its table at once.
__global__ __launch_bounds__(kMaxTeamSize) void set_aside_kernel(
    const __grid_constant__ ExchangeArgs args, const Team team) {
  if (thread_in_grid() == 0) *args.next = 0;
  for (int64_t index = thread_in_grid() >> team.shift;; index += teams_in_grid(team)) {
    const auto [row, arrives, leaves, cached, aside] = Crossing::at(args, index);
    if (!__any_sync(kWholeWarp, arrives || leaves)) return;
    copy_row(team, cached, aside);
    write_to_table(args.part, team, cached.only_if(leaves && !aside.dim), row);
  }
}

// Blocks take rows from a counter, since with fixed ranges they would drift apart.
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
    write_to_table(args.part, team, aside, row);
    const RowRef stored = in_table(args.part, arrives ? row : kNoRow);
    if (stored.dim) cached.dim = stored.dim;
    copy_row(team, stored, cached.only_if(arrives));
  }
}

Grid grid_for(int64_t num_rows, Team team, int64_t max_threads) {
  const int threads_per_block = team.size() > kWarpSize ? team.size() : kThreads;
  return Grid::of_threads(std::min(num_rows << team.shift, max_threads), threads_per_block);
}

}  // namespace

extern "C" cudaError_t serrate_cache_write_back(const WriteBackArgs& args, cudaStream_t stream) {
  const Team team = Team::for_width(args.part.cache.width);
  return launch(write_back_kernel, grid_for(args.rows.size, team, args.max_threads), stream, args,
                team);
}

extern "C" cudaError_t serrate_cache_exchange(const ExchangeArgs& args, cudaStream_t stream) {
  const Team team = Team::for_width(args.part.cache.width);
  const Grid grid = grid_for(args.rows.size, team, args.max_threads);
  if (const auto status = launch(set_aside_kernel, grid, stream, args, team)) return status;
  return launch(sweep_kernel, grid_for(args.rows.size, team, kMaxSweepThreads), stream, args, team);
}

}  // namespace serrate::embedding
