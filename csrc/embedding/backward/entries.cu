// Makes the entry of every id, with the repairs of `faults.cuh`. Memory limits the speed.

#include "embedding/backward/entries.cuh"
#include "embedding/faults.cuh"
#include "embedding/ids.cuh"
#include "embedding/segments.cuh"

namespace serrate::embedding {

enum class Pooling : uint8_t { kSum, kMean, kNone };

struct EntriesArgs {
  Indices ids;
  Indices offsets;
  Indices dim_offsets;
  Indices first_rows;  // these three are per feature
  Indices rows_per_table;
  Indices wanted;  // zero for a feature whose ids are to have no row; or none
  Segments segments;
  Divisor batch_size;
  const float* sample_weights;  // or null
  MutableIndices keys;
  void* sources;
  uint64_t num_rows;
  uint64_t gradient_stride;
  uint32_t piece_shift;
  bool has_factors;
  Pooling pooling;
  BadIds bad_ids;
};

static_assert(sizeof(EntriesArgs) == 376);

namespace {

struct Entry {
  uint64_t key;
  Source source;
};

__device__ Entry entry_of(const EntriesArgs& args, int64_t position, int64_t id, int64_t bag) {
  const Entry none = {args.num_rows, {}};
  if (id == kPadding || bag < 0) return none;
  if (bag == args.offsets.size - 2 && position >= end_of_bags(args.ids, args.offsets)) return none;

  uint32_t feature;
  int64_t element;
  if (args.segments.exist()) {
    const uint32_t segment = args.segments.all().find(bag, args.segments.first_bags);
    feature = args.segments.feature_of(segment);
    const uint32_t dim = args.dim_offsets[feature + 1] - args.dim_offsets[feature];
    const int64_t start = args.segments.output_start(segment, dim);
    if (start < 0) return none;
    element = start + (bag - args.segments.first_bags[segment]) * dim;
  } else {
    const auto [quotient, sample] = args.batch_size.divide(bag);
    feature = quotient;
    element = args.pooling == Pooling::kNone
                  ? position * args.gradient_stride
                  : sample * args.gradient_stride + args.dim_offsets[feature];
  }
  const uint64_t num_rows = args.rows_per_table[feature];
  const bool is_bad = static_cast<uint64_t>(id) >= num_rows;
  if (is_bad && (num_rows == 0 || args.bad_ids == BadIds::kPadding)) return none;
  if (args.wanted.size > 0 && !args.wanted[feature]) return none;

  float factor = args.sample_weights ? __ldg(args.sample_weights + position) : 1;
  if (args.pooling == Pooling::kMean) {
    const int64_t end = repaired_offset(args.ids, args.offsets, bag + 1);
    factor *= 1.0f / max(end - clamp(args.offsets[bag], end), int64_t{1});
  }
  const uint64_t row = is_bad ? 0 : id;
  return {args.first_rows[feature] + row, {uint32_t(element >> args.piece_shift), factor}};
}

__global__ __launch_bounds__(IdTiles::kThreads) void entries_kernel(
    const __grid_constant__ EntriesArgs args) {
  // Without the last offset, which may need repair, and would mislead the search.
  Indices starts = args.offsets;
  --starts.size;
  IdTiles::for_each(args.ids, starts, [&](int64_t position, int64_t id, int64_t bag) {
    const auto [key, source] = entry_of(args, position, id, bag);
    args.keys.set(position, key);
    if (args.has_factors) {
      static_cast<Source*>(args.sources)[position] = source;
    } else {
      static_cast<uint32_t*>(args.sources)[position] = source.piece;
    }
  });
}

}  // namespace

extern "C" cudaError_t serrate_entries(const EntriesArgs& args, cudaStream_t stream) {
  return launch(entries_kernel, IdTiles::grid_for(args.ids), stream, args);
}

}  // namespace serrate::embedding
