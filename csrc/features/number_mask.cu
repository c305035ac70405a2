// fused_number_mask gives 0.0 where a value equals one of its column's masks, and 1.0 elsewhere.
//
// The masks are sorted doubles, none of them NaN. Converting them to the values' dtype keeps their
// order, because the GPU's conversion to an integer saturates. A few masks are compared one by one,
// at the speed of memory. Longer lists get a binary search.

#include "features/columns.cuh"
#include "features/sorted.cuh"

namespace serrate::features {
namespace {

// Up to this many masks are compared one by one. It must not exceed the size of a warp.
constexpr uint32_t kMaxComparedMasks = 16;  // [rust: usize]

template <class T>
__device__ T converted(double mask) {
  if constexpr (std::is_same_v<T, int32_t>) return __double2int_rz(mask);
  if constexpr (std::is_same_v<T, int64_t>) return __double2ll_rz(mask);
  return mask;
}

template <class T>
struct NumberMask {
  using Tile = features::Tile<32 / sizeof(T)>;
  static constexpr int N = Tile::kPerThread;

  __device__ static void run(const Tile& tile, const SortedList& masks) {
    T values[N];
    tile.read(values);
    const auto mask_at = [&](uint32_t index) { return converted<T>(masks.at<double>(index)); };
    float kept[N];
    if (masks.size <= kMaxComparedMasks) {
      compare(mask_at, masks.size, values, kept);
    } else {
      with_shared_copy<2048>(mask_at, masks.size,
                             [&](auto key_at) { search(key_at, masks.size, values, kept); });
    }
    tile.template write<float>([&](int i) { return kept[i]; });
  }

  // Each lane loads one mask and broadcasts it, so that no load waits for the one before it.
  template <class MaskAt>
  __device__ static void compare(MaskAt mask_at, uint32_t size, const T (&values)[N],
                                 float (&kept)[N]) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    const T own = lane < size ? mask_at(lane) : T{};
#pragma unroll
    for (int i = 0; i < N; ++i) kept[i] = 1;
#pragma unroll 1
    for (uint32_t index = 0; index < size; ++index) {
      const T mask = __shfl_sync(kWholeWarp, own, index);
#pragma unroll
      for (int i = 0; i < N; ++i) kept[i] = values[i] == mask ? 0 : kept[i];
    }
  }

  template <class MaskAt>
  __device__ static void search(MaskAt mask_at, uint32_t size, const T (&values)[N],
                                float (&kept)[N]) {
    uint32_t ends[N];
    upper_bounds(mask_at, size, values, ends);
#pragma unroll
    for (int i = 0; i < N; ++i) kept[i] = mask_at(max(ends[i], 1u) - 1) == values[i] ? 0 : 1;
  }
};

}  // namespace

extern "C" cudaError_t serrate_number_mask(const ColumnsArgs<SortedList>& args,
                                           cudaStream_t stream) {
  switch (args.dtype) {
    case Number::kFloat32:
      return launch_columns<NumberMask<float>>(args, stream);
    case Number::kFloat64:
      return launch_columns<NumberMask<double>>(args, stream);
    case Number::kInt32:
      return launch_columns<NumberMask<int32_t>>(args, stream);
    default:
      return launch_columns<NumberMask<int64_t>>(args, stream);
  }
}

}  // namespace serrate::features
