// The pooled lookup's instances for served tables.

#include "embedding/lookup/pooled.cuh"
#include "embedding/lookup/served_source.cuh"

namespace serrate::embedding {

extern "C" cudaError_t serrate_pooled_served_lookup(const PooledArgs& args, cudaStream_t stream) {
  const Sources& sources = args.sources;
  const bool is_general =
      sources.sample_weights || sources.pruning.firsts.size > 0 || sources.cache.data;
  const auto kernel = is_general ? pooled_kernel<ServedSource<true>, 4, 8>
                                 : pooled_kernel<ServedSource<false>, 8, 8>;
  return launch_pooled(kernel, args, stream);
}

}  // namespace serrate::embedding
