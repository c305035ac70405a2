// Searches one index, or fills it. A thread owns an id.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/batch/rows.cuh"
#include "embedding/keyed/index.cuh"

namespace serrate::embedding {

struct FindArgs {  // [rust]
  KeyIndex index;
  Indices ids;
  int64_t* rows;
};

struct InsertArgs {  // [rust]
  KeyIndex index;
  const Slot* entries;  // Empty ones are left out.
  int64_t num_entries;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void find_kernel(const __grid_constant__ FindArgs args) {
  const int64_t position = thread_in_grid();
  if (position >= args.ids.size) return;
  args.rows[position] = max(int64_t{args.index.find(args.ids[position]).slot.row}, kNoRow);
}

__global__ __launch_bounds__(kThreads) void insert_kernel(const __grid_constant__ InsertArgs args) {
  if (thread_in_grid() >= args.num_entries) return;
  if (const Slot entry = args.entries[thread_in_grid()]; entry.row != kEmpty) {
    args.index.insert(entry);
  }
}

}  // namespace

extern "C" cudaError_t serrate_keyed_find(const FindArgs& args, cudaStream_t stream) {
  return launch(find_kernel, Grid::of_threads(args.ids.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_keyed_insert(const InsertArgs& args, cudaStream_t stream) {
  return launch(insert_kernel, Grid::of_threads(args.num_entries, kThreads), stream, args);
}

}  // namespace serrate::embedding
