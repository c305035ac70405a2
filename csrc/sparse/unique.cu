// The steps between the sorts that find each table's distinct ids. `src/sparse/unique/` has their
// order. A thread owns one id, or a few, or one bag, and the sorts limit the speed.

#include "sparse/tile.cuh"

namespace serrate::sparse {

struct Features {
  Indices first_ids;       // of each feature, which is added to its ids
  Indices first_features;  // of each table, and the last one's end
  Indices offsets;
  Divisor batch_size;

  // Which is not real for a bag that is in none.
  __device__ int64_t table_of(int64_t bag) const {
    const int64_t feature = batch_size.divide(bag).quotient;
    if (!is_real(bag, offsets) || feature >= first_ids.size - 1) return -1;
    return SegmentRange::all(first_features).find(feature, first_features);
  }

  __device__ int64_t first_feature(int64_t table) const {
    return clamp(first_features[table], first_ids.size - 1);
  }
};

// An int64 that is sorted by its upper half.
struct alignas(8) Entry {
  int32_t position;
  int32_t table;  // the number of tables for an id that is in none
};

struct UniqueKeysArgs {
  Features features;
  Indices ids;
  int64_t* keys;  // which count from the table's first id
  Entry* entries;
  unsigned long long* used_bits;  // zeroed
};

struct HeadsArgs {
  const int64_t* keys;
  const Entry* sorted;
  int32_t* is_head;  // whether it differs from the one before
  int64_t count;
};

struct DistinctArgs {
  Features features;
  Indices ids;
  const Entry* sorted;
  const int64_t* heads_before;  // one more than the ids
  MutableIndices lengths;
  MutableIndices offsets;
  MutableIndices distinct_ids;
  int64_t* inverse;
};

static_assert(sizeof(UniqueKeysArgs) == 168 && sizeof(HeadsArgs) == 32);
static_assert(sizeof(DistinctArgs) == 264);

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kTileThreads) void keys_kernel(
    const __grid_constant__ UniqueKeysArgs args) {
  const Features& features = args.features;
  uint64_t bits = 0;
  for_each_id(args.ids, features.offsets, [&](int64_t position, uint64_t key, int64_t bag) {
    int64_t table = features.table_of(bag);
    if (is_real(table, features.first_features)) {
      key += features.first_ids[features.batch_size.divide(bag).quotient];
      key -= features.first_ids[features.first_feature(table)];
    } else {
      table = features.first_features.size - 1;
    }
    args.keys[position] = key;
    args.entries[position] = {int32_t(position), int32_t(table)};
    bits |= key;
  });
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    bits |= __shfl_xor_sync(kWholeWarp, bits, lanes);
  }
  // Most warps have no bit to add, and a load is cheaper than queueing for one address.
  if (threadIdx.x % kWarpSize == 0 && (bits & ~__ldcg(args.used_bits))) {
    atomicOr(args.used_bits, bits);
  }
}

__global__ __launch_bounds__(kThreads) void heads_kernel(const HeadsArgs args) {
  const int64_t i = thread_in_grid();
  if (i >= args.count) return;
  const Entry entry = args.sorted[i], previous = args.sorted[max(i - 1, int64_t{0})];
  args.is_head[i] = i == 0 || entry.table != previous.table ||
                    args.keys[entry.position] != args.keys[previous.position];
}

// A table's distinct ids are spread evenly over its bags, the first of which get the remainder.
__device__ void spread(const DistinctArgs& args, int64_t bag) {
  const Features& features = args.features;
  const auto distinct_before = [&](int64_t bag) {
    return args.heads_before[clamp(features.offsets[bag], args.ids.size)];
  };
  int64_t length = 0, offset = distinct_before(bag);
  if (const int64_t table = features.table_of(bag); is_real(table, features.first_features)) {
    const int64_t begin = features.first_feature(table) * features.batch_size.value;
    const int64_t end = features.first_feature(table + 1) * features.batch_size.value;
    const int64_t count = distinct_before(end) - distinct_before(begin);
    const int64_t num_bags = max(end - begin, int64_t{1}), place = bag - begin;
    length = count / num_bags + (place < count % num_bags);
    offset = distinct_before(begin) + place * (count / num_bags) + min(place, count % num_bags);
  }
  if (bag < args.lengths.size) args.lengths.set(bag, length);
  args.offsets.set(bag, offset);
}

__global__ __launch_bounds__(kThreads) void distinct_kernel(
    const __grid_constant__ DistinctArgs args) {
  const int64_t i = thread_in_grid();
  if (i < args.offsets.size) spread(args, i);
  if (i >= args.ids.size) return;
  const int64_t position = args.sorted[i].position, number = args.heads_before[i + 1] - 1;
  args.inverse[position] = number;
  if (number == args.heads_before[i]) args.distinct_ids.set(number, args.ids[position]);
}

}  // namespace

extern "C" cudaError_t serrate_unique_keys(const UniqueKeysArgs& args, cudaStream_t stream) {
  return launch(keys_kernel, grid_of_ids(args.ids), stream, args);
}

extern "C" cudaError_t serrate_unique_heads(const HeadsArgs& args, cudaStream_t stream) {
  return launch(heads_kernel, Grid::of_threads(args.count, kThreads), stream, args);
}

extern "C" cudaError_t serrate_distinct_ids(const DistinctArgs& args, cudaStream_t stream) {
  const Grid grid = Grid::of_threads(std::max(args.ids.size, args.offsets.size), kThreads);
  return launch(distinct_kernel, grid, stream, args);
}

}  // namespace serrate::sparse
