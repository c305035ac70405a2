// Reorders a batch of requests, each of which has its ads' features one after the other, into
// features, each of which has the ads of all requests.
//
// The bags of one request and one feature are a *group*, which moves as one segment unless its
// ads share a bag.

#include "common/access.cuh"
#include "common/search.cuh"

namespace serrate::sparse {

struct ReorderArgs {  // [rust]
  Indices batch_offsets;
  Indices lengths;        // With these, a bag gets its length, and without them its old number.
  MutableIndices output;  // It is `[num_features, output_width]`.
  int64_t num_features;
  int64_t num_ads;
  int64_t output_width;
  int64_t num_bags;
  bool is_broadcast;  // A request has one bag of each feature, for all its ads.
};

struct GroupsArgs {  // [rust]
  Indices batch_offsets;
  Indices offsets;  // Both lists are those of the bags.
  Indices new_offsets;
  int32_t* picks;  // Each new group gets its old number.
  int64_t* group_offsets;
  int64_t* new_group_offsets;
  int64_t num_features;
  int64_t num_ads;
};

namespace {

constexpr int kThreads = 128;
constexpr int kFeaturesPerThread = 8;

// A thread owns one new group. The one after the last writes the ends of both lists.
__global__ __launch_bounds__(kThreads) void groups_kernel(const GroupsArgs args) {
  const int64_t group = thread_in_grid(), num_requests = args.batch_offsets.size - 1;
  const int64_t num_groups = args.num_features * num_requests, num_bags = args.offsets.size - 1;
  if (group > num_groups) return;
  int64_t old_group = group, bag = num_bags, new_bag = num_bags;
  if (group < num_groups) {
    const uint32_t feature = uint32_t(group) / uint32_t(num_requests);
    const int64_t request = group - feature * num_requests;
    const int64_t first_ad = clamp(args.batch_offsets[request], args.num_ads);
    const int64_t count = clamp(args.batch_offsets[request + 1], args.num_ads) - first_ad;
    args.picks[group] = old_group = request * args.num_features + feature;
    bag = clamp(args.num_features * first_ad + feature * count, num_bags);
    new_bag = feature * args.num_ads + first_ad;
  }
  args.group_offsets[old_group] = args.offsets[bag];
  args.new_group_offsets[group] = args.new_offsets[new_bag];
}

// A thread owns one ad. It finds the ad's request, and then writes its bags for several features.
__global__ __launch_bounds__(kThreads) void reorder_kernel(const ReorderArgs args,
                                                           const uint32_t blocks_across) {
  const int64_t ad = int64_t{blockIdx.x % blocks_across} * kThreads + threadIdx.x;
  const int64_t first_feature = int64_t{blockIdx.x / blocks_across} * kFeaturesPerThread;
  if (ad >= args.output_width) return;
  const Indices& offsets = args.batch_offsets;
  const int64_t request = SegmentRange::all(offsets).find(ad, offsets);
  uint64_t first_bag = args.num_bags, step = 0;
  if (ad < args.num_ads && is_real(request, offsets)) {
    const uint64_t first_ad = offsets[request];
    first_bag = args.is_broadcast ? args.num_features * request
                                  : args.num_features * first_ad + (ad - first_ad);
    step = args.is_broadcast ? 1 : offsets[request + 1] - first_ad;
  }
  int64_t results[kFeaturesPerThread];
#pragma unroll
  for (int i = 0; i < kFeaturesPerThread; ++i) {
    const int64_t bag = min(first_bag + (first_feature + i) * step, uint64_t(args.num_bags));
    results[i] = !args.lengths.data ? bag : bag < args.num_bags ? args.lengths[bag] : 0;
  }
#pragma unroll
  for (int i = 0; i < kFeaturesPerThread; ++i) {
    const int64_t feature = first_feature + i;
    if (feature < args.num_features) args.output.set(feature * args.output_width + ad, results[i]);
  }
}

}  // namespace

extern "C" cudaError_t serrate_reorder_bags(const ReorderArgs& args, cudaStream_t stream) {
  const int64_t across = ceil_div(args.output_width, kThreads);
  const Grid grid = {across * ceil_div(args.num_features, kFeaturesPerThread), kThreads};
  return launch(reorder_kernel, grid, stream, args, uint32_t(across));
}

extern "C" cudaError_t serrate_reorder_groups(const GroupsArgs& args, cudaStream_t stream) {
  const int64_t num_groups = args.num_features * (args.batch_offsets.size - 1);
  return launch(groups_kernel, Grid::of_threads(num_groups + 1, kThreads), stream, args);
}

}  // namespace serrate::sparse
