// The steps between the sorts that find each table's distinct ids. `src/sparse/unique/mod.rs` calls
// them in order. A thread owns one id, a few ids or one bag, and the sorts limit the speed.

#include "sparse/tile.cuh"

namespace serrate::sparse {

// Says which feature and which table each bag belongs to.
struct BagTables {         // [rust]
  Indices first_ids;       // Each feature's first row, which is added to its ids.
  Indices first_features;  // Each table's first feature, followed by the last table's end.
  Indices offsets;
  Divisor batch_size;

  // For a bag that is in no table, the result fails `is_real`.
  __device__ int64_t table_of(int64_t bag) const {
    const int64_t feature = batch_size.divide(bag).quotient;
    if (!is_real(bag, offsets) || feature >= first_ids.size - 1) return -1;
    return SegmentRange::all(first_features).find(feature, first_features);
  }

  __device__ int64_t first_feature(int64_t table) const {
    return clamp(first_features[table], first_ids.size - 1);
  }
};

// An id's position and table. The sort reads it as an int64, and orders it by its upper half.
struct alignas(8) SortEntry {  // [rust: Pod]
  int32_t position;
  int32_t table;  // An id that is in no table gets the number of tables.
};

struct UniqueKeysArgs {  // [rust]
  BagTables tables;
  Indices ids;
  int64_t* keys;  // Each id's row, counted from the first row of its table.
  SortEntry* entries;
  unsigned long long* used_bits;  // The union of all keys' bits. The caller zeroes it.
};

struct HeadsArgs {  // [rust]
  const int64_t* keys;
  const SortEntry* sorted;
  int32_t* is_head;  // This gets 1 where a sorted id differs from the one before it, and else 0.
  int64_t count;
};

struct DistinctArgs {  // [rust]
  BagTables tables;
  Indices ids;
  const SortEntry* sorted;
  const int64_t* heads_before;  // The exclusive sum of `is_head`, followed by its total.
  MutableIndices lengths;
  MutableIndices offsets;
  MutableIndices distinct_ids;
  int64_t* inverse;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kTileThreads) void keys_kernel(
    const __grid_constant__ UniqueKeysArgs args) {
  const BagTables& tables = args.tables;
  uint64_t bits = 0;
  for_each_id(args.ids, tables.offsets, [&](int64_t position, uint64_t key, int64_t bag) {
    int64_t table = tables.table_of(bag);
    if (is_real(table, tables.first_features)) {
      key += tables.first_ids[tables.batch_size.divide(bag).quotient];
      key -= tables.first_ids[tables.first_feature(table)];
    } else {
      table = tables.first_features.size - 1;
    }
    args.keys[position] = key;
    args.entries[position] = {int32_t(position), int32_t(table)};
    bits |= key;
  });
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    bits |= __shfl_xor_sync(kWholeWarp, bits, lanes);
  }
  // Most warps have no new bit, and a load is cheaper than an atomic on a contended address.
  if (threadIdx.x % kWarpSize == 0 && (bits & ~__ldcg(args.used_bits))) {
    atomicOr(args.used_bits, bits);
  }
}

__global__ __launch_bounds__(kThreads) void heads_kernel(const HeadsArgs args) {
  const int64_t i = thread_in_grid();
  if (i >= args.count) return;
  const SortEntry entry = args.sorted[i], previous = args.sorted[max(i - 1, int64_t{0})];
  args.is_head[i] = i == 0 || entry.table != previous.table ||
                    args.keys[entry.position] != args.keys[previous.position];
}

// Spreads a table's distinct ids evenly over its bags. The first bags get the remainder.
__device__ void spread_over_bags(const DistinctArgs& args, int64_t bag) {
  const BagTables& tables = args.tables;
  const auto distinct_before = [&](int64_t bag) {
    return args.heads_before[clamp(tables.offsets[bag], args.ids.size)];
  };
  int64_t length = 0, offset = distinct_before(bag);
  if (const int64_t table = tables.table_of(bag); is_real(table, tables.first_features)) {
    const int64_t begin = tables.first_feature(table) * tables.batch_size.value;
    const int64_t end = tables.first_feature(table + 1) * tables.batch_size.value;
    const int64_t count = distinct_before(end) - distinct_before(begin);
    const int64_t num_bags = max(end - begin, int64_t{1}), index = bag - begin;
    length = count / num_bags + (index < count % num_bags);
    offset = distinct_before(begin) + index * (count / num_bags) + min(index, count % num_bags);
  }
  if (bag < args.lengths.size) args.lengths.set(bag, length);
  args.offsets.set(bag, offset);
}

__global__ __launch_bounds__(kThreads) void distinct_kernel(
    const __grid_constant__ DistinctArgs args) {
  const int64_t i = thread_in_grid();
  if (i < args.offsets.size) spread_over_bags(args, i);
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
