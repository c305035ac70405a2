// Deals the bags of a pooled lookup to blocks.
//
// One feature's bags may have a hundred ids and the next one's a single id, and only the device can
// see that. A block takes for granted that they are dealt evenly, while one of its warps looks. If
// a feature is busy, each gets a few blocks instead, and the rest in proportion to its ids.
#pragma once

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "embedding/segments.cuh"

namespace serrate::embedding {

constexpr int kMaxBagsPerBlock = 256;

// Consecutive bags of one feature, or none.
struct BagRange {
  int64_t first_bag;
  int64_t first_sample;  // of the batch, or of the segment
  uint32_t feature;
  uint32_t segment;
  uint32_t count;
  uint32_t num_halvings;  // that `count` has had, which makes its pieces as much narrower
};

struct DealByIds {
  Divisor bag_multiple;   // of the number of bags in a block
  uint64_t max_even_ids;  // of a group of features that is not busy
  uint32_t num_blocks;    // or none, to deal evenly in any case
  uint32_t min_blocks;    // of a feature: enough to keep to kMaxBagsPerBlock
  uint32_t max_halvings;  // of `bag_multiple`, for a feature with blocks to spare
  float blocks_per_id;
};

struct Bags {
  Indices offsets;  // feature-major
  Segments segments;
  int64_t batch_size;
  Divisor bags_per_block;
  Divisor blocks_per_feature;
  DealByIds by_ids;
  uint32_t num_features;
  uint32_t group_size;  // so that a warp has a lane for each group of features

  // Blocks past the last feature's get no bags. With segments, this only guesses the feature.
  __device__ BagRange deal_evenly(uint32_t block) const {
    const auto [feature, index] = blocks_per_feature.divide_narrow(block);
    const bool has_bags = feature < num_features && !segments.exist();
    return range(feature, index, has_bags ? bags_per_block.value : 0, 0);
  }

  // A whole warp calls this, and gets the same answer in every block.
  __device__ bool need_a_search() const {
    if (by_ids.num_blocks == 0) return segments.exist();
    const uint32_t first = threadIdx.x % kWarpSize * group_size;
    const uint64_t start = first_id_of(min(first, num_features));
    const uint64_t end = first_id_of(min(first + group_size, num_features));
    return __any_sync(kWholeWarp, end - start > by_ids.max_even_ids);
  }

  // A whole warp calls this.
  __device__ BagRange search(uint32_t block) const {
    if (segments.exist()) return deal_by_segments(block);
    return block < by_ids.num_blocks ? deal_by_ids(block) : BagRange{};
  }

 private:
  __device__ int64_t first_id_of(uint32_t feature) const { return offsets[feature * batch_size]; }

  // Segments take their turns in one row of blocks, and each gets one to spare.
  __device__ BagRange deal_by_segments(uint32_t block) const {
    const struct {
      const Bags& bags;
      __device__ int64_t operator[](int64_t segment) const {
        return bags.bags_per_block.divide(bags.segments.first_bags[segment]).quotient + segment;
      }
    } first_blocks = {*this};
    const uint32_t segment = segments.all().find(block, first_blocks);
    const int64_t first_sample = (block - first_blocks[segment]) * bags_per_block.value;
    const int64_t first_bag = segments.first_bags[segment] + first_sample;
    const int64_t num_left = segments.first_bags[segment + 1] - first_bag;
    const uint32_t count = clamp(num_left, bags_per_block.value);
    return {first_bag, first_sample, segments.feature_of(segment), segment, count, 0};
  }

  // The search goes 32 ways at a time, so up to 32 features cost one wait for memory. Whatever the
  // offsets hold, every bag is in exactly one block's range.
  __device__ BagRange deal_by_ids(uint32_t block) const {
    const uint32_t lane = threadIdx.x % kWarpSize, least = by_ids.min_blocks;
    // The features that are left begin at `first`, and share the extra blocks from low to high.
    uint32_t first = 0, low = 0, high = by_ids.num_blocks - num_features * least;
    for (int shift = (31 - __clz((num_features - 1) | 1)) / 5 * 5; shift >= 0; shift -= 5) {
      const uint32_t feature = min(first + (uint64_t{lane} << shift), uint64_t{num_features});
      const uint32_t stated = __float2uint_rz(first_id_of(feature) * by_ids.blocks_per_id);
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
    const Divisor& multiple = by_ids.bag_multiple;
    const uint32_t too_few = (batch_size - 1) / (least + high - low);
    uint32_t count = too_few - multiple.divide_narrow(too_few).remainder + multiple.value;
    uint32_t num_halvings = 0;
    for (; num_halvings < by_ids.max_halvings && count / 2 > too_few; ++num_halvings) count /= 2;
    return range(first, block - (first * least + low), min(count, kMaxBagsPerBlock), num_halvings);
  }

  __device__ BagRange range(uint32_t feature, uint32_t index, uint32_t count,
                            uint32_t num_halvings) const {
    const int64_t first = uint64_t{index} * count;
    count = clamp(batch_size - first, count);
    return {feature * batch_size + first, first, feature, 0, count, num_halvings};
  }
};

static_assert(sizeof(Bags) == 216);

}  // namespace serrate::embedding
