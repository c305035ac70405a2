// Assigns the bags of a pooled lookup to blocks.
//
// One feature's bags may have a hundred wide rows and the next one's a single narrow row, and only
// the device can see that. A block starts on an even assignment, while one of its warps weighs the
// features. If one is *busy*, each gets a few blocks, and the rest go to them by their cost.
#pragma once

#include "common/divisor.cuh"
#include "common/warp.cuh"
#include "embedding/batch/variable.cuh"

namespace serrate::embedding {

constexpr int kPooledThreads = 128;       // [rust]
constexpr int kUsualStagedPerThread = 8;  // [rust] A thread stages this many rows at once.
constexpr int kMaxBagsPerBlock = 256;     // [rust]

constexpr int kDeepBlocksPerSm = 4;  // [rust]

// A bag costs as much as this many more rows would, and a row as much as this many more columns.
constexpr int kRowsPerBag = 2;      // [rust]
constexpr int kColumnsPerRow = 32;  // [rust]

// How many rows a thread has in flight: 4, 8, 16 or 32.
enum class Depth : uint8_t {  // [rust]
  kShallow,
  kMedium,
  kDeep,
  kDeepest,  // Only plain tables of 16- and 32-bit floats have this kernel.
};

// Consecutive bags of one feature. The range may be empty.
struct BagRange {
  int64_t first_bag;
  int64_t first_sample;  // In a variable batch, samples count from the segment's start.
  uint32_t feature;
  uint32_t segment;
  uint32_t count;
};

struct BagAssignment {  // [rust]
  Indices offsets;      // The bags go by feature, and then by sample.
  VariableBatch variable;
  int64_t batch_size;
  Divisor bags_per_block;  // These two hold where all features cost about the same.
  Divisor blocks_per_feature;
  uint32_t num_features;
  uint32_t num_extra_blocks;  // These go by cost. With none, the features are not weighed.
  float max_even_cost;        // A feature that costs more is busy.

  // Blocks past the last feature's get no bags. In a variable batch, this only guesses the feature.
  __device__ BagRange assign_evenly(uint32_t block) const {
    const auto [feature, index] = blocks_per_feature.divide_narrow(block);
    const bool has_bags = feature < num_features && !variable.exists();
    return range(feature, index, has_bags ? bags_per_block.value : 0);
  }

  // A whole warp calls this, and gets the same answer in every block.
  __device__ bool need_a_search(const Indices& dim_offsets) const {
    if (num_extra_blocks == 0) return variable.exists();
    const Group group = Group::of_lane(0, num_features);
    return __any_sync(kWholeWarp,
                      cost_of(group, dim_offsets) > max_even_cost * (group.end - group.first));
  }

  // A whole warp calls this. A thread can load up to `max_width` columns at once.
  __device__ BagRange search(uint32_t block, const Indices& dim_offsets, uint32_t max_width) const {
    return variable.exists() ? assign_by_segments(block)
                             : assign_by_cost(block, dim_offsets, max_width);
  }

 private:
  // The features that one lane weighs together.
  struct Group {
    uint32_t first;
    uint32_t end;

    __device__ static Group of_lane(uint32_t first, uint32_t end) {
      const uint32_t size = (end - first - 1) / kWarpSize + 1;
      first = min(first + threadIdx.x % kWarpSize * size, end);
      return {first, min(first + size, end)};
    }
  };

  __device__ float cost_of(Group group, const Indices& dim_offsets) const {
    const float count = group.end - group.first;
    const int64_t num_ids =
        offsets[group.end * batch_size] - uint64_t(offsets[group.first * batch_size]);
    const uint32_t num_columns = dim_offsets[group.end] - dim_offsets[group.first];
    const float num_rows = fmaxf(num_ids, 0) + kRowsPerBag * count * batch_size;
    return num_rows * (__fdividef(num_columns, fmaxf(count, 1)) + kColumnsPerRow);
  }

  // The search goes 32 ways at a time. Whatever the offsets hold, every bag is in exactly one
  // block's range.
  __device__ BagRange assign_by_cost(uint32_t block, const Indices& dim_offsets,
                                     uint32_t max_width) const {
    const uint32_t least = (batch_size - 1) / kMaxBagsPerBlock + 1;
    if (block >= num_features * least + num_extra_blocks) return {};
    // The features that are left share `num_extra` blocks, and `block` counts from their first.
    Group left = {0, num_features};
    uint32_t num_extra = num_extra_blocks;
    while (left.end - left.first > 1) {
      const Group own = Group::of_lane(left.first, left.end);
      const float cost = cost_of(own, dim_offsets);
      // Integers keep the shares in order, however the floats have been rounded.
      const uint32_t share_end =
          inclusive_sum_in_warp(__fdividef(cost, sum_in_warp(cost)) * 0x1.fffp30f);
      const uint32_t extra_end =
          own.end == left.end ? num_extra : __umulhi(2 * share_end, num_extra);
      const uint32_t blocks_end = (own.end - left.first) * least + extra_end;
      const uint32_t lane = __popc(__ballot_sync(kWholeWarp, blocks_end <= block));
      const auto of_lane = [](uint32_t value, uint32_t lane) {
        return __shfl_sync(kWholeWarp, value, lane);
      };
      block -= of_lane(blocks_end, lane - 1) * (lane > 0);
      num_extra = of_lane(extra_end, lane) - of_lane(extra_end, lane - 1) * (lane > 0);
      left = {of_lane(own.first, lane), of_lane(own.end, lane)};
    }
    const uint32_t dim = dim_offsets[left.end] - dim_offsets[left.first];
    const uint32_t too_few = (batch_size - 1) / (least + num_extra);
    return range(left.first, block, full_rounds(too_few, dim >> (__ffs(dim | max_width) - 1)));
  }

  // Returns a number of bags above `too_few` that leaves no thread idle in its last round.
  __device__ static uint32_t full_rounds(uint32_t too_few, uint32_t num_vectors) {
    const uint32_t side_by_side = max(kPooledThreads / max(num_vectors, 1u), 1u);
    uint32_t count = too_few - too_few % side_by_side + side_by_side;
    // Narrower vectors keep as many threads busy with half the bags.
    while (count / 2 > too_few) count /= 2;
    return min(count, kMaxBagsPerBlock);
  }

  // The segments get consecutive blocks, and each gets one to spare.
  __device__ BagRange assign_by_segments(uint32_t block) const {
    const struct {
      const BagAssignment& bags;
      __device__ int64_t operator[](int64_t segment) const {
        return bags.bags_per_block.divide(bags.variable.first_bags[segment]).quotient + segment;
      }
    } first_blocks = {*this};
    const uint32_t segment = variable.all().find(block, first_blocks);
    const int64_t first_sample = (block - first_blocks[segment]) * bags_per_block.value;
    const int64_t first_bag = variable.first_bags[segment] + first_sample;
    const int64_t num_left = variable.first_bags[segment + 1] - first_bag;
    const uint32_t count = clamp(num_left, bags_per_block.value);
    return {first_bag, first_sample, variable.feature_of(segment), segment, count};
  }

  __device__ BagRange range(uint32_t feature, uint32_t index, uint32_t count) const {
    const int64_t first = uint64_t{index} * count;
    return {feature * batch_size + first, first, feature, 0,
            uint32_t(clamp(batch_size - first, count))};
  }
};

}  // namespace serrate::embedding
