// Makes the entry of every id, with the lookup's repairs.
//
// A block owns a tile of ids, as `ids.cuh` describes.

#include "embedding/batch/columns.cuh"
#include "embedding/batch/entries.cuh"
#include "embedding/batch/faults.cuh"
#include "embedding/batch/ids.cuh"
#include "embedding/batch/variable.cuh"
#include "embedding/tables/table.cuh"

namespace serrate::embedding {

struct EntriesArgs {  // [rust]
  Indices ids;        // There are fewer than 2^31.
  Indices offsets;
  Indices dim_offsets;
  const Table* tables;  // Each feature has a descriptor.
  Indices wanted;       // If there are any, a feature with a zero here gets no rows.
  VariableBatch variable;
  Divisor batch_size;
  const float* sample_weights;  // These may be null.
  void* keys;
  void* sources;
  uint64_t no_key;
  uint64_t gradient_stride;
  uint32_t vector_shift;
  uint32_t num_multiprocessors;
  bool has_wide_keys;
  bool has_factors;
  PoolingMode pooling;
  BadIds bad_ids;
};

namespace {

// Consecutive bags of one feature, whose gradients are one stride apart. Instructions limit the
// speed, so this has all that an id needs ready, and in 32 bits where those suffice.
template <class Key>
struct Segment {
  uint32_t first_bag;
  uint32_t num_bags;
  uint32_t first_vector;
  uint32_t stride;
  Key first_key;
  RowMap map;

  __device__ static Segment of(const EntriesArgs& args, uint32_t bag) {
    Segment segment = {bag, 1, 0, 0, 0, {0, kNoRow}};
    if (bag == IdTiles::kBeforeAllBags) return segment;
    uint32_t feature;
    int64_t start = 0, stride = args.gradient_stride;
    if (args.variable.exists()) {
      const Indices& first_bags = args.variable.first_bags;
      const uint32_t number = args.variable.all().find(bag, first_bags);
      feature = args.variable.feature_of(number);
      segment.first_bag = first_bags[number];
      segment.num_bags = first_bags[number + 1] - segment.first_bag;
      stride = args.dim_offsets[feature + 1] - args.dim_offsets[feature];
      start = args.variable.output_start(number, stride);
    } else {
      const auto [quotient, sample] = args.batch_size.divide_narrow(bag);
      feature = quotient;
      segment.first_bag = bag - sample;
      segment.num_bags = args.batch_size.value;
      if (args.pooling != PoolingMode::kNone) start = args.dim_offsets[feature];
    }
    segment.first_vector = start >> args.vector_shift;
    segment.stride = stride >> args.vector_shift;
    const Table& table = args.tables[feature];
    const RowMap map = RowMap::of(__ldg(&table.num_rows), args.bad_ids);
    segment.first_key = __ldg(&table.first_key);
    if (start >= 0 && (args.wanted.size == 0 || args.wanted[feature])) segment.map = map;
    return segment;
  }

  __device__ bool has(uint32_t bag) const { return bag - first_bag < num_bags; }
};

__device__ float one_over_length(const EntriesArgs& args, int64_t bag) {
  const int64_t end = repaired_offset(args.ids, args.offsets, bag + 1);
  return 1.0f / max(end - clamp(args.offsets[bag], end), int64_t{1});
}

template <class Key, bool HasFactors>
__global__ __launch_bounds__(IdTiles::kThreads, IdTiles::kBlocksPerSm) void entries_kernel(
    const __grid_constant__ EntriesArgs args, const IdTiles tiles) {
  // The search leaves out the last offset, which may need repair and would mislead it.
  Indices starts = args.offsets;
  --starts.size;
  // The last warp has no search to do, and so has time for this.
  __shared__ uint32_t end;
  if (threadIdx.x == IdTiles::kThreads - 1) end = end_of_bags(args.ids, args.offsets);

  const auto weight_at = [&](uint32_t position) {
    return HasFactors && args.sample_weights ? __ldg(args.sample_weights + position) : 1;
  };
  Segment<Key> segment = {};
  const auto visit = [&](uint32_t position, int64_t id, uint32_t bag, float factor) {
    if (!segment.has(bag)) segment = Segment<Key>::of(args, bag);
    const bool is_unused = bag + 1 == uint32_t(starts.size) && position >= end;
    const int64_t row = segment.map.row_of(id);
    const Key key = is_unused || row == kNoRow ? Key(args.no_key) : segment.first_key + Key(row);
    static_cast<Key*>(args.keys)[position] = key;

    const uint32_t sample = args.pooling == PoolingMode::kNone ? position : bag - segment.first_bag;
    const uint32_t vector = segment.first_vector + sample * segment.stride;
    if constexpr (HasFactors) {
      if (args.pooling == PoolingMode::kMean && key != Key(args.no_key)) {
        factor *= one_over_length(args, bag);
      }
      static_cast<GradientSource*>(args.sources)[position] = {vector, factor};
    } else {
      static_cast<uint32_t*>(args.sources)[position] = vector;
    }
  };
  tiles.for_each(args.ids, starts, weight_at, visit);
}

template <class Key>
auto kernel_for(const EntriesArgs& args) {
  return args.has_factors ? entries_kernel<Key, true> : entries_kernel<Key, false>;
}

}  // namespace

extern "C" cudaError_t serrate_entries(const EntriesArgs& args, cudaStream_t stream) {
  const auto kernel = args.has_wide_keys ? kernel_for<uint64_t>(args) : kernel_for<uint32_t>(args);
  const IdTiles tiles = IdTiles::of(args.ids, args.num_multiprocessors);
  return launch(kernel, tiles.grid_for(args.ids), stream, args, tiles);
}

}  // namespace serrate::embedding
