// The pooled lookup's instances for tables that all have one format.

#include "embedding/lookup/pooled.cuh"

namespace serrate::embedding {

namespace {

template <class Row>
auto kernel_for(const PooledArgs& args) {
  using Plain = PlainSource<Row>;
  using General = GeneralSource<Row>;
  // Only the usual formats are worth more than one instance.
  if constexpr (sizeof(Row) > sizeof(void*) || sizeof(typename Row::Sum) > sizeof(float)) {
    return pooled_kernel<General, 4, 6>;
  } else if (args.sources.sample_weights || args.sources.cache.data) {
    return args.depth == Depth::kDeep ? pooled_kernel<General, 16, kDeepBlocksPerSm>
                                      : pooled_kernel<General, 4, 8>;
  } else {
    if (args.depth == Depth::kShallow) return pooled_kernel<Plain, 4, 10>;
    if (args.depth == Depth::kMedium) return pooled_kernel<Plain, 8, 8>;
    if (args.depth == Depth::kDeep) return pooled_kernel<Plain, 16, kDeepBlocksPerSm>;
    return pooled_kernel<Plain, kDeepest, kDeepBlocksPerSm>;
  }
}

}  // namespace

extern "C" cudaError_t serrate_pooled_lookup(const PooledArgs& args, cudaStream_t stream) {
  return with_row(args.sources.tables.format, args.sources.has_mixed_formats(), [&](auto row) {
    return launch_pooled(kernel_for<decltype(row)>(args), args, stream);
  });
}

}  // namespace serrate::embedding
