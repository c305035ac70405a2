// Makes the entry of every id, with the lookup's repairs.
//
// A block owns a tile of ids, as `ids.cuh` describes. Memory limits the speed.

#include "embedding/batch/columns.cuh"
#include "embedding/batch/entries.cuh"
#include "embedding/batch/faults.cuh"
#include "embedding/batch/ids.cuh"
#include "embedding/batch/variable.cuh"
#include "embedding/tables/table.cuh"

namespace serrate::embedding {

struct EntriesArgs {  // [rust]
  Indices ids;
  Indices offsets;
  Indices dim_offsets;
  const Table* tables;  // Each feature has a descriptor.
  Indices wanted;       // If there are any, a feature with a zero here gets no rows.
  VariableBatch variable;
  Divisor batch_size;
  const float* sample_weights;  // These may be null.
  MutableIndices keys;
  void* sources;
  uint64_t no_key;
  uint64_t gradient_stride;
  uint32_t vector_shift;
  bool has_factors;
  PoolingMode pooling;
  BadIds bad_ids;
};

namespace {

struct Entry {
  uint64_t key;
  GradientSource source;
};

__device__ Entry entry_of(const EntriesArgs& args, int64_t position, int64_t id, int64_t bag) {
  const Entry none = {args.no_key, {}};
  if (id == kPadding || bag < 0) return none;
  if (bag == args.offsets.size - 2 && position >= end_of_bags(args.ids, args.offsets)) return none;

  uint32_t feature;
  int64_t element;
  if (args.variable.exists()) {
    const uint32_t segment = args.variable.all().find(bag, args.variable.first_bags);
    feature = args.variable.feature_of(segment);
    const uint32_t dim = args.dim_offsets[feature + 1] - args.dim_offsets[feature];
    const int64_t start = args.variable.output_start(segment, dim);
    if (start < 0) return none;
    element = start + (bag - args.variable.first_bags[segment]) * dim;
  } else {
    const auto [quotient, sample] = args.batch_size.divide(bag);
    feature = quotient;
    element = args.pooling == PoolingMode::kNone
                  ? position * args.gradient_stride
                  : sample * args.gradient_stride + args.dim_offsets[feature];
  }
  const Table& table = args.tables[feature];
  const int64_t row = RowMap::of(__ldg(&table.num_rows), args.bad_ids).row_of(id);
  if (row == kNoRow) return none;
  if (args.wanted.size > 0 && !args.wanted[feature]) return none;

  float factor = args.sample_weights ? __ldg(args.sample_weights + position) : 1;
  if (args.pooling == PoolingMode::kMean) {
    const int64_t end = repaired_offset(args.ids, args.offsets, bag + 1);
    factor *= 1.0f / max(end - clamp(args.offsets[bag], end), int64_t{1});
  }
  return {uint64_t(__ldg(&table.first_key) + row),
          {uint32_t(element >> args.vector_shift), factor}};
}

__global__ __launch_bounds__(IdTiles::kThreads) void entries_kernel(
    const __grid_constant__ EntriesArgs args) {
  // The search leaves out the last offset, which may need repair and would mislead it.
  Indices starts = args.offsets;
  --starts.size;
  IdTiles::for_each(args.ids, starts, [&](int64_t position, int64_t id, int64_t bag) {
    const auto [key, source] = entry_of(args, position, id, bag);
    args.keys.set(position, key);
    if (args.has_factors) {
      static_cast<GradientSource*>(args.sources)[position] = source;
    } else {
      static_cast<uint32_t*>(args.sources)[position] = source.vector;
    }
  });
}

}  // namespace

extern "C" cudaError_t serrate_entries(const EntriesArgs& args, cudaStream_t stream) {
  return launch(entries_kernel, IdTiles::grid_for(args.ids), stream, args);
}

}  // namespace serrate::embedding
