// fused_bucketized: for each value, the number of its column's boundaries that it is not below.
// With boundaries [1, 2, 2, 3], the values [0.5, 2, NaN] give [0, 3, 4].
//
// The boundaries have the values' dtype, or in a packed call are doubles that are rounded to it.
// Memory limits the speed up to about a hundred boundaries.

#include "features/columns.cuh"
#include "features/sorted.cuh"

namespace serrate::features {
namespace {

template <class T, class Boundary, int PerThread>
struct Bucketize {
  using Tile = features::Tile<PerThread>;

  __device__ static void run(const Tile& tile, const Sorted& boundaries) {
    T values[Tile::kPerThread];
    tile.read(values);
    uint32_t buckets[Tile::kPerThread];
    with_staged<2048>([&](uint32_t index) { return T(boundaries.at<Boundary>(index)); },
                      boundaries.size,
                      [&](auto key_at) { upper_bounds(key_at, boundaries.size, values, buckets); });
    tile.template write<int64_t>([&](int i) { return buckets[i]; });
  }
};

template <class T>
cudaError_t bucketize(const ColumnsArgs<Sorted>& args, cudaStream_t stream) {
  // Finding a tile among offsets takes longer, so those are larger: 59 us against 76 on an H100,
  // for 100 columns with 12.8 million values.
  return args.packing ? launch_packed<Bucketize<T, double, 8>>(args, stream)
                      : launch_listed<Bucketize<T, T, 4>>(args, stream);
}

}  // namespace

extern "C" cudaError_t serrate_bucketize(const ColumnsArgs<Sorted>& args, cudaStream_t stream) {
  return (args.dtype == Number::kFloat32 ? bucketize<float> : bucketize<double>)(args, stream);
}

}  // namespace serrate::features
