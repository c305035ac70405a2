// Copies each token's quantised key and its scale to their slots in the indexer's cache.
//
// A slot counts the cache's bytes in row-major order, whatever its strides. A thread owns four
// bytes of a key, or its scale. The launch limits the speed, since a step has few tokens.

#include "common/access.cuh"
#include "common/divisor.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate::fp8 {

constexpr int kCacheRank = 4;   // [rust]
constexpr int kScaleBytes = 4;  // [rust]

struct ScatterArgs {     // [rust]
  const uint32_t* keys;  // Both are contiguous.
  const uint32_t* scales;
  Divisor words_per_token;  // The last word is the scale.
  int64_t num_tokens;
  Indices key_slots;
  Indices scale_slots;
  uint8_t* cache;
  int64_t cache_bytes;
  Divisor sizes[kCacheRank];
  int64_t strides[kCacheRank];
  bool has_whole_words;  // Whether four bytes at a multiple of four are one aligned word.
};

namespace {

constexpr int kThreads = 256;

__device__ uint8_t* address_of(const ScatterArgs& args, uint64_t slot) {
  uint8_t* address = args.cache;
#pragma unroll
  for (int dim = kCacheRank - 1; dim >= 0; --dim) {
    const auto [rest, index] = args.sizes[dim].divide(slot);
    address += index * args.strides[dim], slot = rest;
  }
  return address;
}

__global__ __launch_bounds__(kThreads) void scatter_kernel(
    const __grid_constant__ ScatterArgs args) {
  const auto [token, word] = args.words_per_token.divide(thread_in_grid());
  if (token >= args.num_tokens) return;
  const int64_t key_words = args.words_per_token.value - 1;
  const bool is_scale = word == key_words;
  const uint32_t bytes = is_scale ? args.scales[token] : args.keys[token * key_words + word];
  const int64_t key_slot = args.key_slots[token], scale_slot = args.scale_slots[token];
  const auto fits = [&](int64_t slot, int64_t size) {
    return slot >= 0 && slot <= args.cache_bytes - size;
  };
  if (!fits(key_slot, key_words * sizeof(bytes)) || !fits(scale_slot, kScaleBytes)) return;

  const uint64_t slot = is_scale ? scale_slot : key_slot + word * sizeof(bytes);
  if (args.has_whole_words && slot % sizeof(bytes) == 0) {
    *reinterpret_cast<uint32_t*>(address_of(args, slot)) = bytes;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < sizeof(bytes); ++i) *address_of(args, slot + i) = bytes >> 8 * i;
}

}  // namespace

extern "C" cudaError_t serrate_scatter_keys(const ScatterArgs& args, cudaStream_t stream) {
  const Grid grid = Grid::of_threads(args.num_tokens * args.words_per_token.value, kThreads);
  return launch(scatter_kernel, grid, stream, args);
}

}  // namespace serrate::fp8
