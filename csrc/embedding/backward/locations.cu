// Where the row cache has the row of each entry. Another batch may have fetched or evicted it since
// the forward pass, so the backward pass looks again.
//
// A thread owns an entry. The L2 cache's rate limits the speed: a set is 256 bytes.

#include "embedding/backward/storage.cuh"

namespace serrate::embedding {

struct LocationsArgs {
  Indices keys;
  Layout layout;
  Indices first_rows;  // of each table among the cached ones, or negative
  Tags tags;
  // Only for an update. Its keys are sorted, and only the first of a run gets its location.
  Cells<int32_t> changed;
  int32_t* locations;
};

static_assert(sizeof(LocationsArgs) == 152);

namespace {

constexpr int kThreads = 128;

__device__ int32_t location_at(const LocationsArgs& args, int64_t position) {
  const int64_t key = args.keys[position];
  if (key == args.layout.num_rows) return kCacheMiss;
  if (args.changed.exist() && position > 0 && args.keys[position - 1] == key) return kCacheMiss;
  const TableLayout& table = args.layout.table_of(key);
  const int64_t first_row = args.first_rows[&table - args.layout.tables];
  return first_row < 0 ? kCacheMiss : args.tags.locate(first_row + key - table.first_row);
}

__global__ __launch_bounds__(kThreads) void locations_kernel(
    const __grid_constant__ LocationsArgs args) {
  if (thread_in_grid() >= args.keys.size) return;
  const int32_t location = args.locations[thread_in_grid()] = location_at(args, thread_in_grid());
  if (args.changed.has(location)) args.changed[location] = true;
}

}  // namespace

extern "C" cudaError_t serrate_entry_locations(const LocationsArgs& args, cudaStream_t stream) {
  return launch(locations_kernel, Grid::of_threads(args.keys.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
