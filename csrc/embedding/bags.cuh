// Deals the bags of a pooled lookup to blocks.
//
// One feature's bags may have a hundred ids and the next one's a single id, and only the device can
// see that. So each feature gets a few blocks, and the rest in proportion to its ids.
#pragma once

#include "common/indices.cuh"
#include "common/launch.cuh"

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
  uint32_t num_features;
  uint32_t num_blocks;
  uint32_t min_blocks;    // of a feature: enough to keep to kMaxBagsPerBlock
  uint32_t bag_multiple;  // what a block's threads take at once
  float blocks_per_id;

  // Whatever the offsets hold, every bag is in exactly one block's range.
  __device__ BagRange of_block(uint32_t block) const {
    struct Start {
      uint32_t feature, block;
    } low = {0, 0}, high = {num_features, num_blocks};
    if (blocks_per_id == 0) {
      const uint32_t feature = block / min_blocks;
      low = {feature, feature * min_blocks}, high = {feature + 1, (feature + 1) * min_blocks};
    }
    while (high.feature - low.feature > 1) {
      const uint32_t feature = (low.feature + high.feature) / 2;
      const uint32_t extra = __float2uint_rz(offsets[feature * batch_size] * blocks_per_id);
      const uint32_t earliest = low.block + (feature - low.feature) * min_blocks;
      const uint32_t latest = high.block - (high.feature - feature) * min_blocks;
      const Start middle = {feature, min(max(feature * min_blocks + extra, earliest), latest)};
      if (block < middle.block) {
        high = middle;
      } else {
        low = middle;
      }
    }
    const uint32_t fair = (batch_size - 1) / (high.block - low.block);
    const uint32_t count = min((fair / bag_multiple + 1) * bag_multiple, kMaxBagsPerBlock);
    const int64_t first = uint64_t{block - low.block} * count;
    return {first, low.feature, static_cast<uint32_t>(clamp(batch_size - first, count))};
  }
};

static_assert(sizeof(Bags) == 64);

}  // namespace serrate::embedding
