// Gives each id the factor that turns a sum into a mean which does not count padding. A few lanes
// share a bag: they count its ids, and then write its factors.

#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/batch/id_rules.cuh"

namespace serrate::embedding {

struct MeansArgs {  // [rust]
  Indices ids;
  Indices offsets;
  Indices is_mean;      // A feature with a zero here is summed, so its factors are 1.
  const IdRule* rules;  // These may be null.
  Divisor batch_size;
  float* factors;
};

namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerBag = 8;

__global__ __launch_bounds__(kThreads) void means_kernel(const __grid_constant__ MeansArgs args) {
  const int64_t bag = thread_in_grid() / kLanesPerBag;
  const bool exists = bag < args.offsets.size - 1;
  const auto start_of = [&](int64_t bag) {
    return exists ? clamp(args.offsets[bag], args.ids.size) : 0;
  };
  const int64_t first = start_of(bag) + threadIdx.x % kLanesPerBag, end = start_of(bag + 1);
  const int64_t feature = exists ? args.batch_size.divide(bag).quotient : 0;
  const bool is_mean = exists && args.is_mean[feature];
  const IdRule rule = IdRule::of(args.rules, feature);

  int64_t count = 0;
  for (int64_t position = first; is_mean && position < end; position += kLanesPerBag) {
    count += !rule.is_padding(args.ids[position]);
  }
  for (int step = 1; step < kLanesPerBag; step *= 2) {
    count += __shfl_xor_sync(kWholeWarp, count, step);
  }
  const float factor = 1.0f / max(count, int64_t{1});
  for (int64_t position = first; position < end; position += kLanesPerBag) {
    args.factors[position] = factor;
  }
}

}  // namespace

extern "C" cudaError_t serrate_means(const MeansArgs& args, cudaStream_t stream) {
  const Grid grid = Grid::of_threads((args.offsets.size - 1) * kLanesPerBag, kThreads);
  return launch(means_kernel, grid, stream, args);
}

}  // namespace serrate::embedding
