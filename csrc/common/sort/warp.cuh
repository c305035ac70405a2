// Sorts 32 pairs of a key and a value, one in each lane, in registers.
//
// It is a bitonic network of 15 exchanges. Equal keys are put in the order of their values, so with
// the lane as the value the sort is stable.
#pragma once

#include "common/launch.cuh"

namespace serrate {

enum class Order { kAscending, kDescending };

// The whole warp calls this. Keys need a total order, so none may be NaN.
template <Order KeyOrder, class Key, class Value>
__device__ void sort_as_warp(Key& key, Value& value) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int run = 2; run <= kWarpSize; run *= 2) {
#pragma unroll
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const Key other_key = __shfl_xor_sync(kWholeWarp, key, distance);
      const Value other_value = __shfl_xor_sync(kWholeWarp, value, distance);
      const bool has_first_key = KeyOrder == Order::kAscending ? key < other_key : key > other_key;
      const bool has_first = has_first_key || (key == other_key && value < other_value);
      // Every other run is sorted backwards, so that each two of them rise and then fall.
      const bool wants_first = !(lane & distance) == !(lane & run);
      if (has_first != wants_first) key = other_key, value = other_value;
    }
  }
}

}  // namespace serrate
