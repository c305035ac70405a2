// The three steps of ids_partition around its sort and its scan. A thread owns one id or one part.
//
// An id's *slice* is its low 16 bits, and each part owns a range of the slices. An id's *key* has
// the slice on top, so that the sort brings each part's ids together.

#include "common/search.cuh"

namespace serrate::features {

constexpr int kSliceBits = 16;  // [rust: u32]

struct KeysArgs {  // [rust]
  Indices ids;
  int64_t* keys;
};

struct HeadsArgs {  // [rust]
  Indices sorted_keys;
  int32_t* is_head;  // A head is the first copy of an id.
};

struct PartitionArgs {  // [rust]
  Indices sorted_keys;
  const int32_t* positions;
  const int32_t* heads_before;  // There is one more of these than there are keys.
  uint32_t num_parts;
  int64_t* unique;
  int64_t* counts;
  int32_t* reverse;
};

namespace {

constexpr int kThreads = 256;
constexpr int kRestBits = 64 - kSliceBits;
constexpr uint32_t kNumSlices = 1 << kSliceBits;

// The sort takes keys as signed, so their top bit is flipped.
__device__ int64_t key_of(uint64_t id) { return (id << kRestBits | id >> kSliceBits) ^ INT64_MIN; }

__device__ int64_t id_of(int64_t key) {
  const uint64_t bits = key ^ INT64_MIN;
  return bits << kSliceBits | bits >> kRestBits;
}

__global__ __launch_bounds__(kThreads) void keys_kernel(const KeysArgs args) {
  if (const int64_t i = thread_in_grid(); i < args.ids.size) args.keys[i] = key_of(args.ids[i]);
}

__global__ __launch_bounds__(kThreads) void heads_kernel(const HeadsArgs args) {
  const Indices& keys = args.sorted_keys;
  if (const int64_t i = thread_in_grid(); i < keys.size) {
    args.is_head[i] = i == 0 || keys[i] != keys[i - 1];
  }
}

__device__ int32_t heads_before_part(const PartitionArgs& args, uint32_t part) {
  const Indices& keys = args.sorted_keys;
  const uint32_t slice =
      part * (kNumSlices / args.num_parts) + min(part, kNumSlices % args.num_parts);
  if (slice == 0) return 0;
  const int64_t last_key = key_of(uint64_t{UINT64_MAX} << kSliceBits | (slice - 1));
  return args.heads_before[SegmentRange::all(keys).find(last_key, keys) + 1];
}

__global__ __launch_bounds__(kThreads) void partition_kernel(const PartitionArgs args) {
  const int64_t i = thread_in_grid();
  if (i < args.sorted_keys.size) {
    const int32_t rank = args.heads_before[i + 1] - 1;
    args.reverse[args.positions[i]] = rank;
    if (args.heads_before[i] == rank) args.unique[rank] = id_of(args.sorted_keys[i]);
  }
  if (i < args.num_parts)
    args.counts[i] = heads_before_part(args, i + 1) - heads_before_part(args, i);
}

}  // namespace

extern "C" cudaError_t serrate_partition_keys(const KeysArgs& args, cudaStream_t stream) {
  return launch(keys_kernel, Grid::of_threads(args.ids.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_partition_heads(const HeadsArgs& args, cudaStream_t stream) {
  return launch(heads_kernel, Grid::of_threads(args.sorted_keys.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_partition(const PartitionArgs& args, cudaStream_t stream) {
  const int64_t num_threads = max(args.sorted_keys.size, int64_t{args.num_parts});
  return launch(partition_kernel, Grid::of_threads(num_threads, kThreads), stream, args);
}

}  // namespace serrate::features
