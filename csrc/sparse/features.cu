// The first step in permuting features. All the bags of a feature move together, so its values are
// one segment, whose length is the sum of theirs.
//
// A block either sums the lengths of one input feature, or copies the lengths of one output
// feature. Launches limit the speed.

#include <cub/block/block_reduce.cuh>

#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::sparse {

struct FeatureLengthsArgs {  // [rust]
  Indices lengths;  // The shape is [num_features, batch_size], with fewer than 2^31 entries.
  Indices permute;
  MutableIndices permuted_lengths;  // A feature that is out of range gets zeros.
  int64_t* totals;
  uint64_t num_features;
  int64_t batch_size;
  int64_t max_length;  // The sums clamp each length to 0..max_length.
};

namespace {

// Calls `visit(bag, length)` for each of a feature's bags that belongs to this thread.
template <int Threads, class Visit>
__device__ void for_each_bag(const FeatureLengthsArgs& args, uint32_t feature, Visit visit) {
  constexpr int kInFlight = 8;
  const uint32_t batch_size = args.batch_size;
  for (uint32_t first = threadIdx.x; first < batch_size; first += kInFlight * Threads) {
    int64_t lengths[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      lengths[i] = args.lengths[feature * batch_size + min(first + i * Threads, batch_size - 1)];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * Threads < batch_size) visit(first + i * Threads, lengths[i]);
    }
  }
}

template <int Threads>
__global__ __launch_bounds__(Threads) void features_kernel(const FeatureLengthsArgs args) {
  if (blockIdx.x >= args.num_features) {
    const int64_t target = blockIdx.x - args.num_features;
    const uint64_t feature = args.permute[target];
    const auto copy = [&](uint32_t bag, int64_t length) {
      args.permuted_lengths.set(target * args.batch_size + bag, length);
    };
    if (feature < args.num_features) return for_each_bag<Threads>(args, feature, copy);
    for (uint32_t bag = threadIdx.x; bag < args.batch_size; bag += Threads) copy(bag, 0);
    return;
  }

  int64_t sum = 0;
  for_each_bag<Threads>(args, blockIdx.x,
                        [&](uint32_t, int64_t length) { sum += clamp(length, args.max_length); });
  using Reduce = cub::BlockReduce<int64_t, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) args.totals[blockIdx.x] = sum;
}

}  // namespace

extern "C" cudaError_t serrate_measure_features(const FeatureLengthsArgs& args,
                                                cudaStream_t stream) {
  constexpr int kFew = 128, kMany = 1024;
  const int64_t num_blocks = args.num_features + args.permute.size;
  return args.batch_size <= kMany
             ? launch(features_kernel<kFew>, {num_blocks, kFew}, stream, args)
             : launch(features_kernel<kMany>, {num_blocks, kMany}, stream, args);
}

}  // namespace serrate::sparse
