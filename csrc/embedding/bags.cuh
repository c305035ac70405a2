// Deals the bags of a pooled lookup to blocks.
//
// One feature's bags may have a hundred ids and the next one's a single id, and only the device can
// see that. So each feature gets a few blocks, and the rest in proportion to its ids.
#pragma once

#include "common/divisor.cuh"
#include "common/indices.cuh"

namespace serrate::embedding {

constexpr int kMaxBagsPerBlock = 256;

// Consecutive bags of one feature, or none.
struct BagRange {
  int64_t first_sample;
  uint32_t feature;
  uint32_t count;
};

struct Bags {
  Indices offsets;  // feature-major
  int64_t batch_size;
  Divisor min_blocks;  // of a feature: enough to keep to kMaxBagsPerBlock
  uint32_t num_features;
  uint32_t num_blocks;
  uint32_t bag_multiple;  // of the number of bags in a block
  float blocks_per_id;

  // For when `blocks_per_id` is zero. Then each feature has just enough blocks of `bag_multiple`.
  __device__ BagRange deal_evenly(uint32_t block) const {
    const auto [feature, index] = min_blocks.divide_narrow(block);
    return range(feature, index, bag_multiple);
  }

  // Whatever the offsets hold, every bag is in exactly one block's range.
  __device__ BagRange deal_by_ids(uint32_t block) const {
    const uint32_t least = min_blocks.value;
    struct Start {
      uint32_t feature, block;
    } low = {0, 0}, high = {num_features, num_blocks};
    while (high.feature - low.feature > 1) {
      const uint32_t feature = (low.feature + high.feature) / 2;
      const uint32_t extra = __float2uint_rz(offsets[feature * batch_size] * blocks_per_id);
      const uint32_t earliest = low.block + (feature - low.feature) * least;
      const uint32_t latest = high.block - (high.feature - feature) * least;
      const Start middle = {feature, min(max(feature * least + extra, earliest), latest)};
      if (block < middle.block) {
        high = middle;
      } else {
        low = middle;
      }
    }
    const uint32_t too_few = (batch_size - 1) / (high.block - low.block);
    const uint32_t count = min((too_few / bag_multiple + 1) * bag_multiple, kMaxBagsPerBlock);
    return range(low.feature, block - low.block, count);
  }

 private:
  __device__ BagRange range(uint32_t feature, uint32_t index, uint32_t count) const {
    const int64_t first = uint64_t{index} * count;
    return {first, feature, static_cast<uint32_t>(clamp(batch_size - first, count))};
  }
};

static_assert(sizeof(Bags) == 72);

}  // namespace serrate::embedding
