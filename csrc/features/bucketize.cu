// fused_bucketized counts, for each value, the boundaries of its column that are not above it. With
// boundaries [1, 2, 2, 3], the values [0.5, 2, NaN] give [0, 3, 4].
//
// The boundaries have the values' dtype. In a packed call they are doubles, and are rounded to that
// dtype. Memory limits the speed up to about a hundred boundaries.

#include "features/columns.cuh"
#include "features/sorted.cuh"

namespace serrate::features {
namespace {

template <class T, class Boundary, int PerThread>
struct Bucketize {
  using Tile = features::Tile<PerThread>;

  __device__ static void run(const Tile& tile, const SortedList& boundaries) {
    T values[Tile::kPerThread];
    tile.read(values);
    uint32_t buckets[Tile::kPerThread];
    with_shared_copy<2048>(
        [&](uint32_t index) { return T(boundaries.at<Boundary>(index)); }, boundaries.size,
        [&](auto key_at) { upper_bounds(key_at, boundaries.size, values, buckets); });
    tile.template write<int64_t>([&](int i) { return buckets[i]; });
  }
};

template <class T>
cudaError_t bucketize(const ColumnsArgs<SortedList>& args, cudaStream_t stream) {
  // A packed call takes longer to find its tile, so its tiles are larger. On an H100, that takes
  // 100 columns with 12.8 million values from 76 us to 59.
  return args.packing ? launch_packed<Bucketize<T, double, 8>>(args, stream)
                      : launch_listed<Bucketize<T, T, 4>>(args, stream);
}

}  // namespace

extern "C" cudaError_t serrate_bucketize(const ColumnsArgs<SortedList>& args, cudaStream_t stream) {
  return (args.dtype == Number::kFloat32 ? bucketize<float> : bucketize<double>)(args, stream);
}

}  // namespace serrate::features
