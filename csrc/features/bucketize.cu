// fused_bucketized: for each value, the number of its column's boundaries that it is not below.
// With boundaries [1, 2, 2, 3], the values [0.5, 2, NaN] give [0, 3, 4].
//
// A thread runs its binary searches side by side, which hides their latency, and in shared memory
// where the boundaries fit. It probes exactly where `std::upper_bound` would, so that even unsorted
// boundaries give RecIS's answer. Memory limits the speed up to about a hundred boundaries.

#include "features/columns.cuh"

namespace serrate::features {

struct Boundaries {
  const void* data;  // contiguous, of the values' dtype
  uint32_t size;     // below 2^31
};

static_assert(sizeof(Column<Boundaries>) == 48);

namespace {

template <class T>
struct Bucketize {
  using Input = T;
  static constexpr uint32_t kMaxShared = 2048;

  template <int N>
  __device__ static void search(const T* boundaries, uint32_t size, const T (&values)[N],
                                int64_t (&buckets)[N]) {
    uint32_t low[N], high[N];
#pragma unroll
    for (int i = 0; i < N; ++i) low[i] = 0, high[i] = size;
    const auto probe = [&](int i) {
      const uint32_t middle = (low[i] + high[i]) / 2;
      const bool is_below = values[i] < boundaries[middle];
      high[i] = is_below ? middle : high[i];
      low[i] = is_below ? low[i] : middle + 1;
    };
    // While the shortest range that a search can have left is not empty, none needs a check.
    for (uint32_t shortest = size; shortest > 0; shortest = (shortest - 1) / 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) probe(i);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (low[i] < high[i]) probe(i);
      buckets[i] = low[i];
    }
  }

  template <int N>
  __device__ static void apply(const Boundaries& boundaries, const T (&values)[N],
                               int64_t (&buckets)[N]) {
    const T* global = static_cast<const T*>(boundaries.data);
    if (boundaries.size > kMaxShared) return search(global, boundaries.size, values, buckets);

    __shared__ T shared[kMaxShared];
    for (uint32_t i = threadIdx.x; i < boundaries.size; i += kColumnThreads) shared[i] = global[i];
    __syncthreads();
    search(shared, boundaries.size, values, buckets);
  }
};

}  // namespace

extern "C" cudaError_t serrate_bucketize(const ColumnsArgs<Boundaries>& args, cudaStream_t stream) {
  return args.input_bytes == sizeof(float) ? launch_columns<Bucketize<float>>(args, stream)
                                           : launch_columns<Bucketize<double>>(args, stream);
}

}  // namespace serrate::features
