// Joins the ids and offsets of many features into one batch, in two launches whatever their number.
//
// The first writes the offsets, and finds the features whose offsets are unsound. The second copies
// the ids, and makes padding of those features', so that they read and train nothing. Raw ids
// have no value to spare for that. They stay as they are, and their features are listed as unsound.

#include "common/divisor.cuh"
#include "common/search.cuh"
#include "embedding/batch/id_rules.cuh"

namespace serrate::embedding {

// No table has this id, so a lookup reports it.
constexpr int64_t kBadId = -2;  // [rust: i64]

struct JoinedFeature {  // [rust]
  Indices ids;
  Indices offsets;  // The last may be left out. Without any, all bags have one length.
  uint64_t base;    // This is what the first offset must be.
  uint64_t bag_length;
  int64_t first_id;  // This is the position of its first id among the joined ones.
  bool is_unsound;   // It is false at the launch.

  // Returns a position among its own ids, which is any number if the offsets are unsound.
  __device__ uint64_t start_of(uint64_t sample) const {
    if (offsets.size == 0) return sample * bag_length;
    return sample < offsets.size ? offsets[sample] - base : ids.size;
  }
};

struct JoinArgs {  // [rust]
  JoinedFeature* features;
  int64_t num_features;
  Divisor batch_size;
  MutableIndices ids;
  int64_t* offsets;
  int64_t* flag;    // Unsound offsets set this word to the number of their feature plus 1.
  int64_t padding;  // [rust: i64] This id becomes kPadding, and only this one.
  bool has_padding;
  const IdRule* rules;  // Unless these are null, they replace that padding.
  bool* are_unsound;    // With rules, each feature gets an entry.

  __device__ IdRule rule_of(int64_t feature) const {
    return IdRule::of(rules, feature, has_padding, padding);
  }
};

namespace {

constexpr int kThreads = 256;
constexpr int kIdsPerThread = 4;

__global__ __launch_bounds__(kThreads) void offsets_kernel(const __grid_constant__ JoinArgs args) {
  const int64_t bag = thread_in_grid(), num_bags = args.num_features * args.batch_size.value;
  if (bag == num_bags) args.offsets[bag] = args.ids.size;
  if (bag >= num_bags) return;

  const auto [number, sample] = args.batch_size.divide(bag);
  JoinedFeature& feature = args.features[number];
  const uint64_t size = feature.ids.size;
  const uint64_t start = feature.start_of(sample), end = feature.start_of(sample + 1);
  args.offsets[bag] = feature.first_id + (sample == 0 ? 0 : min(start, size));
  if (sample == 0 && args.rules) args.are_unsound[number] = false;

  bool is_sound = start <= end && end <= size && (sample > 0 || start == 0);
  // A buffer of fixed size may have padding after its last bag.
  if (sample + 1 == args.batch_size.value && end < size) {
    is_sound &= args.rule_of(number).is_padding(feature.ids[end]);
  }
  if (!is_sound) feature.is_unsound = true, *args.flag = number + 1;
}

__global__ __launch_bounds__(kThreads) void ids_kernel(const __grid_constant__ JoinArgs args) {
  const struct {
    const JoinedFeature* features;
    __device__ int64_t operator[](int64_t number) const {
      return __ldg(&features[number].first_id);
    }
  } first_ids = {args.features};

  JoinedFeature feature = {};
  IdRule rule = {};
  int64_t number = 0, end_of_bags = 0;
#pragma unroll
  for (int i = 0; i < kIdsPerThread; ++i) {
    const int64_t position = (int64_t{blockIdx.x} * kIdsPerThread + i) * kThreads + threadIdx.x;
    if (position >= args.ids.size) return;
    if (position >= feature.first_id + feature.ids.size) {
      number = SegmentRange{number, args.num_features - 1}.find(position, first_ids);
      feature = args.features[number], rule = args.rule_of(number);
      end_of_bags = feature.start_of(args.batch_size.value);
    }
    const int64_t own = position - feature.first_id, id = feature.ids[own];
    const bool is_padding = rule.is_padding(id), is_stray = own >= end_of_bags && !is_padding;
    if (is_stray && !feature.is_unsound) *args.flag = number + 1;
    const bool is_dropped = is_stray || feature.is_unsound;
    if (is_dropped && args.rules) args.are_unsound[number] = true;
    const int64_t row = is_dropped || is_padding ? kPadding : id == kPadding ? kBadId : id;
    args.ids.set(position, rule.is_raw() ? id : row);
  }
}

}  // namespace

extern "C" cudaError_t serrate_join(const JoinArgs& args, cudaStream_t stream) {
  const Grid bags = Grid::of_threads(args.num_features * args.batch_size.value + 1, kThreads);
  const cudaError_t status = launch(offsets_kernel, bags, stream, args);
  if (status || args.ids.size == 0) return status;
  const Grid ids = {ceil_div(args.ids.size, kThreads * kIdsPerThread), kThreads};
  return launch(ids_kernel, ids, stream, args);
}

}  // namespace serrate::embedding
