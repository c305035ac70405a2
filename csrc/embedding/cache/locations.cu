// Finds each entry's row in the cache. Another batch may have fetched or evicted it since the
// forward pass, so the backward pass looks again.
//
// A thread owns an entry. The L2 cache's rate limits the speed: a set is 256 bytes.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/cache/tags.cuh"
#include "embedding/tables/table.cuh"

namespace serrate::embedding {

struct LocationsArgs {  // [rust]
  Indices keys;
  TableList tables;
  Indices first_rows;  // Each table's first row among the cached ones, or a negative number.
  TagMatrix tags;
  // Only an update sets these flags. Its keys are sorted, and only the first of a run is located.
  Strided<int32_t> changed;
  int32_t* locations;
};

namespace {

constexpr int kThreads = 128;

__device__ int32_t location_at(const LocationsArgs& args, int64_t position) {
  const int64_t key = args.keys[position];
  if (key == args.tables.no_key) return kCacheMiss;
  if (args.changed.exists() && position > 0 && args.keys[position - 1] == key) return kCacheMiss;
  const Table& table = args.tables.table_of(key);
  const int64_t first_row = args.first_rows[&table - args.tables.tables];
  return first_row < 0 ? kCacheMiss : args.tags.locate(first_row + key - table.first_key);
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
