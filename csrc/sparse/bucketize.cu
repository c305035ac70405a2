// Splits every bag among the ranks that hold its rows.
//
// The ids arrive bag by bag and must leave rank by rank, so the new order is a stable sort by rank.
// Before the sort, a thread *routes* a fixed number of ids to their ranks, however long the bags
// are. After it, a thread gathers the ids for some positions of the output. Unlike an atomic cursor
// for each bag and rank, this keeps the order within a bag. It also needs no scan of the new
// lengths, which grow with the number of ranks.

#include "common/access.cuh"
#include "sparse/tile.cuh"

namespace serrate::sparse {

// An optional tensor that is absent has null data.
struct RouteArgs {  // [rust]
  Indices ids;
  Indices offsets;
  Indices first_bags;  // Each feature's first bag and the last one's end, for a variable batch.
  Divisor batch_size;  // The bags of each feature, if `first_bags` is absent.
  // These four have an item for each feature. All but the first are optional.
  Indices block_sizes;
  Indices num_blocks;
  const Indices* bounds;
  const bool* keeps_ids;

  MutableIndices lengths;  // The shape is [num_ranks, bags], and the caller zeroes it.
  int32_t* ranks;          // An id that is in no bag gets `num_ranks`.
  MutableIndices local_ids;
  MutableIndices positions;  // This optional output gets each id's position in its bag.
  uint32_t num_ranks;
  bool keeps_all_ids;
};

// A tensor in the old order, and its output in the new order.
struct ReorderedTensor {  // [rust]
  const char* source;     // Null means that the tensor is absent.
  char* target;
  int64_t element_bytes;
};

struct ReorderArgs {  // [rust]
  const int32_t* order;
  int64_t count;
  ReorderedTensor tensors[3];
  MutableIndices new_indices;  // This optional output gets the inverse of `order`.
};

namespace {

struct Route {
  uint64_t rank;
  uint64_t local_id;
};

// Ids and sizes are read as unsigned, at the width of the ids.
__device__ uint64_t as_unsigned(int64_t value, const RouteArgs& args) {
  return args.ids.is_int64 ? uint64_t(value) : uint32_t(value);
}

__device__ Route by_blocks(uint64_t id, uint64_t block_size, uint64_t num_blocks,
                           uint64_t num_ranks) {
  const uint64_t block = block_size ? id / block_size : num_blocks;
  const uint64_t blocks_per_rank = num_blocks > num_ranks ? num_blocks / num_ranks : 1;
  const auto owner = [&](uint64_t block) {
    return min(blocks_per_rank == 1 ? block : block / blocks_per_rank, num_ranks - 1);
  };
  if (block >= num_blocks) return {owner(id % num_blocks), id / num_blocks};
  const uint64_t rank = owner(block);
  return {rank, id - rank * blocks_per_rank * block_size};
}

__device__ Route by_bounds(uint64_t id, const Indices& bounds, bool is_hashed, uint64_t num_blocks,
                           const RouteArgs& args) {
  const auto bound = [&](int64_t i) { return as_unsigned(bounds[i], args); };
  const uint64_t row = is_hashed ? id % num_blocks * (bound(bounds.size - 1) / num_blocks) : id;
  int64_t low = 0;
  for (int64_t high = bounds.size; low < high;) {
    const int64_t middle = (low + high) >> 1;
    if (bound(middle) <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const bool is_inside = low > 0 && low <= args.num_ranks;
  const uint64_t rank = is_inside ? low - 1 : id % args.num_ranks;
  return {rank, is_hashed ? id / num_blocks : is_inside ? id - bound(rank) : id / args.num_ranks};
}

__device__ Route route_of(uint64_t id, int64_t feature, const RouteArgs& args) {
  const uint64_t block_size = as_unsigned(args.block_sizes[feature], args);
  const uint64_t num_blocks =
      args.num_blocks.data ? max(args.num_blocks[feature], int64_t{1}) : args.num_ranks;
  Route route = args.bounds ? by_bounds(id, args.bounds[feature], !block_size, num_blocks, args)
                            : by_blocks(id, block_size, num_blocks, args.num_ranks);
  if (args.keeps_ids ? args.keeps_ids[feature] : args.keeps_all_ids) route.local_id = id;
  return route;
}

__device__ void count_one(const MutableIndices& counts, int64_t slot) {
  char* address = counts.data + slot * counts.stride_bytes;
  if (counts.is_int64) {
    atomicAdd(reinterpret_cast<unsigned long long*>(address), 1);
  } else {
    atomicAdd(reinterpret_cast<unsigned*>(address), 1);
  }
}

__global__ __launch_bounds__(kTileThreads) void route_kernel(
    const __grid_constant__ RouteArgs args) {
  for_each_id(args.ids, args.offsets, [&](int64_t position, int64_t id, int64_t bag) {
    const uint64_t feature = args.first_bags.data
                                 ? SegmentRange::all(args.first_bags).find(bag, args.first_bags)
                                 : args.batch_size.divide(bag).quotient;
    Route route = {args.num_ranks, 0};
    if (is_real(bag, args.offsets) && feature < args.block_sizes.size) {
      route = route_of(as_unsigned(id, args), feature, args);
      count_one(args.lengths, route.rank * (args.offsets.size - 1) + bag);
    }
    args.ranks[position] = route.rank;
    args.local_ids.set(position, route.local_id);
    if (args.positions.data) args.positions.set(position, position - args.offsets[bag]);
  });
}

constexpr int kThreads = 256;
constexpr int kItemsPerThread = 4;

__global__ __launch_bounds__(kThreads) void reorder_kernel(
    const __grid_constant__ ReorderArgs args) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kItemsPerThread + threadIdx.x;
  const auto new_index = [&](int i) { return first + i * kThreads; };
  int32_t old_indices[kItemsPerThread];
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    old_indices[i] = __ldg(args.order + min(new_index(i), args.count - 1));
    if (args.new_indices.data && new_index(i) < args.count)
      args.new_indices.set(old_indices[i], new_index(i));
  }
  for (const ReorderedTensor& tensor : args.tensors) {
    if (!tensor.source) continue;
    with_width<8>(tensor.element_bytes, [&](auto bytes) {
      using Element = Word<bytes>;
      Element elements[kItemsPerThread];
#pragma unroll
      for (int i = 0; i < kItemsPerThread; ++i) {
        elements[i] = load<Element>(tensor.source + old_indices[i] * sizeof(Element));
      }
#pragma unroll
      for (int i = 0; i < kItemsPerThread; ++i) {
        if (new_index(i) < args.count)
          reinterpret_cast<Element*>(tensor.target)[new_index(i)] = elements[i];
      }
    });
  }
}

}  // namespace

extern "C" cudaError_t serrate_route_ids(const RouteArgs& args, cudaStream_t stream) {
  return launch(route_kernel, grid_of_ids(args.ids), stream, args);
}

extern "C" cudaError_t serrate_reorder_ids(const ReorderArgs& args, cudaStream_t stream) {
  const Grid grid = {ceil_div(args.count, kThreads * kItemsPerThread), kThreads};
  return launch(reorder_kernel, grid, stream, args);
}

}  // namespace serrate::sparse
