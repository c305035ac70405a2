// Assigns the bags of a pooled lookup to blocks.
//
// One feature's bags may have a hundred ids and the next one's a single id, and only the device can
// see that. A block starts on an even assignment, while one of its warps looks for a *busy*
// feature. If there is one, the blocks are rebalanced: each feature gets a few, and the rest go to
// the features in proportion to their ids.
#pragma once

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "embedding/batch/variable.cuh"

namespace serrate::embedding {

// These were chosen on an H100, over widths from 4 to 1024 and bags of 0 to 1000 ids.
constexpr int kPooledThreads = 128;       // [rust]
constexpr int kUsualStagedPerThread = 8;  // [rust] A thread stages this many rows at once.
constexpr int kMaxBagsPerBlock = 256;     // [rust]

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
  uint32_t num_halvings;  // `count` has been halved this often, and so is the width of a vector.
};

struct Rebalancing {      // [rust: Default]
  Divisor bag_multiple;   // A block's number of bags is a multiple of this.
  uint64_t max_even_ids;  // A group of features with more ids is busy.
  uint32_t num_blocks;    // Zero turns rebalancing off.
  uint32_t min_blocks;    // Each feature gets this many, which keeps them to kMaxBagsPerBlock.
  uint32_t max_halvings;  // A feature with blocks to spare halves `bag_multiple` up to this often.
  float blocks_per_id;
};

struct BagAssignment {  // [rust]
  Indices offsets;      // The bags go by feature, and then by sample.
  VariableBatch variable;
  int64_t batch_size;
  Divisor bags_per_block;
  Divisor blocks_per_feature;
  Rebalancing rebalancing;
  uint32_t num_features;
  uint32_t group_size;  // Each lane of a warp looks at a group of this many features.

  // Blocks past the last feature's get no bags. In a variable batch, this only guesses the feature.
  __device__ BagRange assign_evenly(uint32_t block) const {
    const auto [feature, index] = blocks_per_feature.divide_narrow(block);
    const bool has_bags = feature < num_features && !variable.exists();
    return range(feature, index, has_bags ? bags_per_block.value : 0, 0);
  }

  // A whole warp calls this, and gets the same answer in every block.
  __device__ bool need_a_search() const {
    if (rebalancing.num_blocks == 0) return variable.exists();
    const uint32_t first = threadIdx.x % kWarpSize * group_size;
    const uint64_t start = first_id_of(min(first, num_features));
    const uint64_t end = first_id_of(min(first + group_size, num_features));
    return __any_sync(kWholeWarp, end - start > rebalancing.max_even_ids);
  }

  // A whole warp calls this.
  __device__ BagRange search(uint32_t block) const {
    if (variable.exists()) return assign_by_segments(block);
    return block < rebalancing.num_blocks ? assign_by_ids(block) : BagRange{};
  }

 private:
  __device__ int64_t first_id_of(uint32_t feature) const { return offsets[feature * batch_size]; }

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
    return {first_bag, first_sample, variable.feature_of(segment), segment, count, 0};
  }

  // The search goes 32 ways at a time, so up to 32 features cost one wait for memory. Whatever the
  // offsets hold, every bag is in exactly one block's range.
  __device__ BagRange assign_by_ids(uint32_t block) const {
    const uint32_t lane = threadIdx.x % kWarpSize, least = rebalancing.min_blocks;
    // The features that are left begin at `first`, and share the extra blocks from low to high.
    uint32_t first = 0, low = 0, high = rebalancing.num_blocks - num_features * least;
    for (int shift = (31 - __clz((num_features - 1) | 1)) / 5 * 5; shift >= 0; shift -= 5) {
      const uint32_t feature = min(first + (uint64_t{lane} << shift), uint64_t{num_features});
      const uint32_t stated = __float2uint_rz(first_id_of(feature) * rebalancing.blocks_per_id);
      uint32_t before = feature == num_features ? high : min(lane > 0 ? stated : low, high);
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        before = max(before, __shfl_up_sync(kWholeWarp, before, distance));
      }
      const int next = __popc(__ballot_sync(kWholeWarp, feature * least + before <= block));
      first += (next - 1) << shift;
      low = __shfl_sync(kWholeWarp, before, next - 1);
      if (next < kWarpSize) high = __shfl_sync(kWholeWarp, before, next);
    }
    const Divisor& multiple = rebalancing.bag_multiple;
    const uint32_t too_few = (batch_size - 1) / (least + high - low);
    uint32_t count = too_few - multiple.divide_narrow(too_few).remainder + multiple.value;
    uint32_t num_halvings = 0;
    for (; num_halvings < rebalancing.max_halvings && count / 2 > too_few; ++num_halvings) {
      count /= 2;
    }
    return range(first, block - (first * least + low), min(count, kMaxBagsPerBlock), num_halvings);
  }

  __device__ BagRange range(uint32_t feature, uint32_t index, uint32_t count,
                            uint32_t num_halvings) const {
    const int64_t first = uint64_t{index} * count;
    count = clamp(batch_size - first, count);
    return {feature * batch_size + first, first, feature, 0, count, num_halvings};
  }
};

}  // namespace serrate::embedding
