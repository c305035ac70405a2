// The runs of equal keys in a sorted list.
//
//   keys [3, 3, 5, 8, 8, 8]  ->  values [3, 5, 8, 0, 0, 0], lengths [2, 1, 3, 0, 0, 0],
//                                starts [0, 2, 3, 6, 6, 6, 6], and 3 runs
//
// CUB selects the positions at which the key changes. Then a thread owns one entry of each output.
// Memory limits the speed.

#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_select.cuh>

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::embedding {

struct RunsArgs {
  Indices keys;           // fewer than 2^31, and at least one
  int64_t* widened_keys;  // or null
  MutableIndices values;  // runs for which these have no room are left out
  int32_t* lengths;       // as many, or null
  int32_t* starts;        // one more, or null
  int32_t* num_runs;
};

static_assert(sizeof(WithScratch<RunsArgs>) == 112);

namespace {

constexpr int kThreads = 256;
constexpr int kEntriesPerThread = 4;

struct BeginsRun {
  Indices keys;

  __device__ bool operator()(int32_t position) const {
    return (keys[position] != keys[max(position - 1, 0)]) | (position == 0);
  }
};

__global__ __launch_bounds__(kThreads) void describe_kernel(const __grid_constant__ RunsArgs args,
                                                            const int32_t* __restrict__ heads) {
  const int32_t num_runs = __ldg(args.num_runs), size = args.keys.size;
  const auto index_of = [](int i) {
    return (int64_t{blockIdx.x} * kEntriesPerThread + i) * kThreads + threadIdx.x;
  };
  const auto start_of = [&](int64_t run) { return run < num_runs ? heads[run] : size; };

  int32_t starts[kEntriesPerThread], ends[kEntriesPerThread];
  int64_t keys[kEntriesPerThread], values[kEntriesPerThread];
#pragma unroll
  for (int i = 0; i < kEntriesPerThread; ++i) {
    starts[i] = start_of(index_of(i)), ends[i] = start_of(index_of(i) + 1);
    if (args.widened_keys) keys[i] = args.keys[min(index_of(i), args.keys.size - 1)];
  }
#pragma unroll
  for (int i = 0; i < kEntriesPerThread; ++i) values[i] = args.keys[min(starts[i], size - 1)];
#pragma unroll
  for (int i = 0; i < kEntriesPerThread; ++i) {
    const int64_t index = index_of(i);
    if (args.widened_keys && index < size) args.widened_keys[index] = keys[i];
    if (args.starts && index <= args.values.size) args.starts[index] = starts[i];
    if (index >= args.values.size) continue;
    args.values.set(index, index < num_runs ? values[i] : 0);
    if (args.lengths) args.lengths[index] = ends[i] - starts[i];
  }
}

}  // namespace

extern "C" cudaError_t serrate_runs(const WithScratch<RunsArgs>& call, cudaStream_t stream) {
  const RunsArgs& args = call.args;
  // The scratch is where the runs begin, and then CUB's.
  auto* heads = static_cast<int32_t*>(call.scratch);
  const size_t heads_bytes = args.keys.size * sizeof(int32_t);
  size_t cub_bytes = heads ? *call.scratch_bytes - heads_bytes : 0;
  const cudaError_t status = cub::DeviceSelect::If(
      heads ? heads + args.keys.size : nullptr, cub_bytes, thrust::counting_iterator<int32_t>(0),
      heads, args.num_runs, static_cast<int32_t>(args.keys.size), BeginsRun{args.keys}, stream);
  if (!heads) *call.scratch_bytes = heads_bytes + cub_bytes;
  if (!heads || status != cudaSuccess) return status;

  const int64_t num_entries = std::max(args.keys.size, args.values.size + 1);
  const Grid grid = {ceil_div(num_entries, kThreads * kEntriesPerThread), kThreads};
  return launch(describe_kernel, grid, stream, args, static_cast<const int32_t*>(heads));
}

}  // namespace serrate::embedding
