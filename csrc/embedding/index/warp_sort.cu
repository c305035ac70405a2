// Sorts each row of 32 keys, and the row of values with it. A warp owns a row.
//
// Keys of every dtype become int64 in the same order, and are sorted with their lanes. Then each
// lane fetches the key and the value of the lane that it has received. Shuffles limit the speed.

#include "common/number.cuh"
#include "common/sort/warp.cuh"

namespace serrate::embedding {

struct WarpSortArgs {  // [rust]
  const void* keys;    // All four are contiguous.
  const void* values;
  void* sorted_keys;
  void* sorted_values;
  int64_t size;  // It is a multiple of 32.
  Number key_dtype;
  Number value_dtype;
  bool is_ascending;
};

namespace {

constexpr int kThreads = 256;

// As in `torch.sort`, NaN is the largest, and the two zeros are equal.
template <class T>
__device__ int64_t ordinal(T key) {
  if constexpr (std::is_integral_v<T>) {
    return key;
  } else {
    const double number = static_cast<BuiltIn<T>>(key);
    const auto magnitude = bit_cast<int64_t>(fabs(number));
    return isnan(number) ? INT64_MAX : number < 0 ? -magnitude : magnitude;
  }
}

__global__ __launch_bounds__(kThreads) void warp_sort_kernel(const WarpSortArgs args) {
  const int64_t index = thread_in_grid();
  if (index >= args.size) return;
  int64_t key = with_number(args.key_dtype, [&](auto element) {
    return ordinal(static_cast<const decltype(element)*>(args.keys)[index]);
  });
  int source = threadIdx.x % kWarpSize;
  if (args.is_ascending) {
    sort_as_warp<Order::kAscending>(key, source);
  } else {
    sort_as_warp<Order::kDescending>(key, source);
  }
  const auto fetch = [&](Number dtype, const void* input, void* output) {
    with_number(dtype, [&](auto element) {
      using Bits = Word<sizeof(element)>;
      const Bits* row = static_cast<const Bits*>(input) + (index & -kWarpSize);
      static_cast<Bits*>(output)[index] = row[source];
    });
  };
  fetch(args.key_dtype, args.keys, args.sorted_keys);
  fetch(args.value_dtype, args.values, args.sorted_values);
}

}  // namespace

extern "C" cudaError_t serrate_warp_sort(const WarpSortArgs& args, cudaStream_t stream) {
  return launch(warp_sort_kernel, Grid::of_threads(args.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
