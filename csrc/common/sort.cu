// A stable sort of 32-bit keys with 64-bit values, by the keys' low bits.

#include <cub/device/device_radix_sort.cuh>

#include "common/launch.cuh"

namespace serrate {

struct SortArgs {
  const uint32_t* keys;
  const int64_t* values;
  uint32_t* sorted_keys;
  int64_t* sorted_values;
  int64_t size;
  int32_t key_bits;
};

static_assert(sizeof(WithScratch<SortArgs>) == 64);

extern "C" cudaError_t serrate_sort_pairs(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  const SortArgs& args = call.args;
  return cub::DeviceRadixSort::SortPairs(call.scratch, *call.scratch_bytes, args.keys,
                                         args.sorted_keys, args.values, args.sorted_values,
                                         args.size, 0, args.key_bits, stream);
}

}  // namespace serrate
