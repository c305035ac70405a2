// The three steps of ids_partition around its sort and its scan. A thread owns a few ids, or one
// part.
//
// An id's *slice* is its low 16 bits, and each part owns a range of the slices. An id's *key* has
// the slice on top, so that the sort brings each part's ids together.

#include "common/access.cuh"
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
constexpr int kIdsPerThread = 4;
constexpr int kRestBits = 64 - kSliceBits;
constexpr uint32_t kNumSlices = 1 << kSliceBits;

// The sort takes keys as signed, so their top bit is flipped.
__device__ int64_t key_of(uint64_t id) { return (id << kRestBits | id >> kSliceBits) ^ INT64_MIN; }

__device__ int64_t id_of(int64_t key) {
  const uint64_t bits = key ^ INT64_MIN;
  return bits << kSliceBits | bits >> kRestBits;
}

// Calls `read` for each of the thread's positions, and then `write` with what it has returned.
template <class Read, class Write>
__device__ void for_each_position(int64_t count, Read read, Write write) {
  const int64_t first = int64_t{blockIdx.x} * kIdsPerThread * kThreads + threadIdx.x;
  decltype(read(0)) items[kIdsPerThread];
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) items[i] = read(min(first + i * kThreads, count - 1));
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    if (first + i * kThreads < count) write(first + i * kThreads, items[i]);
  }
}

__global__ __launch_bounds__(kThreads) void keys_kernel(const KeysArgs args) {
  for_each_position(
      args.ids.size, [&](int64_t i) { return args.ids[i]; },
      [&](int64_t i, int64_t id) { args.keys[i] = key_of(id); });
}

__global__ __launch_bounds__(kThreads) void heads_kernel(const HeadsArgs args) {
  const Indices& keys = args.sorted_keys;
  for_each_position(
      keys.size, [&](int64_t i) { return keys[i] ^ keys[max(i - 1, int64_t{0})]; },
      [&](int64_t i, int64_t change) { args.is_head[i] = i == 0 || change != 0; });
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
  // Streaming leaves the L2 cache to `reverse`, whose sectors are written four bytes at a time.
  const auto read = [&](int64_t i) {
    return int3{load_streaming<int>(args.positions + i), load_streaming<int>(args.heads_before + i),
                load_streaming<int>(args.heads_before + i + 1) - 1};
  };
  for_each_position(args.sorted_keys.size, read, [&](int64_t i, int3 item) {
    const auto [position, heads_before, rank] = item;
    args.reverse[position] = rank;
    if (heads_before == rank) store_streaming(args.unique + rank, id_of(args.sorted_keys[i]));
  });
  if (const int64_t part = thread_in_grid(); part < args.num_parts) {
    args.counts[part] = heads_before_part(args, part + 1) - heads_before_part(args, part);
  }
}

Grid grid_of(const Indices& ids, int64_t num_parts = 0) {
  return Grid::of_threads(max(ceil_div(ids.size, kIdsPerThread), num_parts), kThreads);
}

}  // namespace

extern "C" cudaError_t serrate_partition_keys(const KeysArgs& args, cudaStream_t stream) {
  return launch(keys_kernel, grid_of(args.ids), stream, args);
}

extern "C" cudaError_t serrate_partition_heads(const HeadsArgs& args, cudaStream_t stream) {
  return launch(heads_kernel, grid_of(args.sorted_keys), stream, args);
}

extern "C" cudaError_t serrate_partition(const PartitionArgs& args, cudaStream_t stream) {
  return launch(partition_kernel, grid_of(args.sorted_keys, args.num_parts), stream, args);
}

}  // namespace serrate::features
