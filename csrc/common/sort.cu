// A stable radix sort of signed keys, with or without values, on a range of their bits.
//
// It is made for the sizes of a batch of ids, which fit the L2 cache. There CUB's sort is bound by
// its number of passes, and by tiles that wait for each other: on an H100 it takes 44 us for 10,000
// keys. This one takes up to 10 bits in a pass, not 8, and no tile waits. A pass has three kernels,
// in which a block owns a tile of keys, or a few digits:
//   count    counts[tile][digit] = how many of the tile's keys have that digit. With very few tiles
//            this is skipped, and each scatter block counts them all.
//   scan     sums each digit's counts over the earlier tiles, and over all.
//            With few tiles this is skipped too.
//   scatter  sorts the tile by digit in shared memory, and moves each run of keys to the output.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "common/access.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"

namespace serrate {

struct SortArgs {      // [rust]
  Indices keys;        // There are fewer than 2^32.
  const void* values;  // They are contiguous. Null stands for the keys' positions.
  void* sorted_keys;
  void* sorted_values;  // Null sorts the keys alone.
  int32_t begin_bit;    // [rust: u32]
  int32_t end_bit;      // [rust: u32]
  bool has_wide_keys;   // Whether `sorted_keys` are int64. If not, keys are clamped to int32.
  bool has_wide_values;
  bool is_short;  // A short list gets smaller tiles, so that it still fills the GPU.
  bool fits_l2;
};

namespace {

// These were chosen on an H100.
constexpr int kThreads = 256;
constexpr int kManyKeysPerThread = 16;
constexpr int kFewKeysPerThread = 4;
constexpr int kMaxDigitBits = 10;
constexpr int kMaxTilesWithoutCount = 12;
constexpr int kMaxTilesWithoutScan = 24;
// Beyond the L2 cache, runs must be long enough to fill sectors.
constexpr int kUncachedDigitBits = 8;

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxDigits = 1 << kMaxDigitBits;
constexpr int kDigitsPerThread = 4;
static_assert(kThreads * kDigitsPerThread >= kMaxDigits);

// A count for each of a thread's digits.
using Counts = Vector<uint32_t, kDigitsPerThread>;

struct Plus {
  __device__ Counts operator()(Counts sums, const Counts& terms) const {
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) sums.at[i] += terms.at[i];
    return sums;
  }
};

template <class Key, int KeysPerThread>
struct Pass {
  static constexpr int kTileSize = kThreads * KeysPerThread;
  static_assert(kTileSize <= UINT16_MAX);
  static constexpr Key kLargest = static_cast<Key>(~0ull >> (65 - 8 * sizeof(Key)));

  Indices keys;
  const void* values;
  Key* sorted_keys;
  void* sorted_values;
  Counts* counts;  // `[num_tiles + 1, num_groups]`, with the totals last.
  uint32_t num_tiles;
  uint32_t num_groups;  // A group has kDigitsPerThread digits.
  uint32_t shift;
  uint32_t mask;

  __host__ __device__ bool has_count_kernel() const {
    return KeysPerThread == kManyKeysPerThread || num_tiles > kMaxTilesWithoutCount;
  }

  __device__ static Key clamped(int64_t key) {
    return min(max(key, int64_t{~kLargest}), int64_t{kLargest});
  }

  __device__ uint32_t digit_of(Key key) const {
    return static_cast<std::make_unsigned_t<Key>>(key ^ ~kLargest) >> shift & mask;
  }

  __device__ Counts& counts_at(uint32_t tile, uint32_t group) const {
    return counts[size_t{tile} * num_groups + group];
  }

  __device__ int64_t tile_start() const { return int64_t{blockIdx.x} * kTileSize; }
  __device__ int tile_size() const { return min(keys.size - tile_start(), int64_t{kTileSize}); }

  // A warp has consecutive keys, 32 at a time.
  __device__ static int index_of(int item) {
    return (threadIdx.x / kWarpSize * KeysPerThread + item) * kWarpSize + threadIdx.x % kWarpSize;
  }

  // The last tile is filled up with keys that stay behind all others.
  __device__ void load(Key (&items)[KeysPerThread]) const {
    const int size = tile_size();
    if (size == kTileSize && keys.stride_bytes == sizeof(Key) &&
        keys.is_int64 == (sizeof(Key) == 8)) {
      const Key* tile = reinterpret_cast<const Key*>(keys.data) + tile_start();
#pragma unroll
      for (int i = 0; i < KeysPerThread; ++i) items[i] = __ldg(tile + index_of(i));
      return;
    }
    int64_t wide[KeysPerThread];
#pragma unroll
    for (int i = 0; i < KeysPerThread; ++i) {
      wide[i] = keys[tile_start() + min(index_of(i), size - 1)];
    }
#pragma unroll
    for (int i = 0; i < KeysPerThread; ++i) {
      items[i] = index_of(i) < size ? clamped(wide[i]) : kLargest;
    }
  }
};

template <class Key, int KeysPerThread>
__global__ __launch_bounds__(kThreads) void count_kernel(
    const __grid_constant__ Pass<Key, KeysPerThread> pass) {
  __shared__ Counts counts[kThreads];
  counts[threadIdx.x] = {};
  Key keys[KeysPerThread];
  pass.load(keys);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) {
    uint32_t* count = reinterpret_cast<uint32_t*>(counts) + pass.digit_of(keys[i]);
    if (pass.index_of(i) < pass.tile_size()) atomicAdd(count, 1);
  }
  __syncthreads();
  if (threadIdx.x < pass.num_groups) pass.counts_at(blockIdx.x, threadIdx.x) = counts[threadIdx.x];
}

// A block owns one group of digits, and a thread consecutive tiles.
template <class Key, int KeysPerThread>
__global__ __launch_bounds__(kThreads) void scan_kernel(
    const __grid_constant__ Pass<Key, KeysPerThread> pass) {
  using Scan = cub::BlockScan<Counts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  constexpr int kTilesPerThread = 4;
  Counts totals = {};
  for (uint32_t done = 0; done < pass.num_tiles; done += kThreads * kTilesPerThread) {
    const uint32_t first = done + threadIdx.x * kTilesPerThread;
    Counts counts[kTilesPerThread] = {}, sums;
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      if (first + i < pass.num_tiles) counts[i] = pass.counts_at(first + i, blockIdx.x);
    }
    Scan(scan).ExclusiveScan(counts, counts, totals, Plus{}, sums);
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      if (first + i < pass.num_tiles) pass.counts_at(first + i, blockIdx.x) = counts[i];
    }
    totals = Plus{}(totals, sums);
    __syncthreads();
  }
  if (threadIdx.x == 0) pass.counts_at(pass.num_tiles, blockIdx.x) = totals;
}

// The lanes that have this lane's digit. `__match_any_sync` is slower where most digits differ.
__device__ uint32_t lanes_with(uint32_t digit, uint32_t mask) {
  uint32_t lanes = kWholeWarp;
#pragma unroll
  for (int bit = 0; bit < kMaxDigitBits; ++bit) {
    if (bit >= 7 && (mask >> bit) == 0) break;
    const bool is_set = digit & 1 << bit;
    const uint32_t set_in = __ballot_sync(kWholeWarp, is_set);
    lanes &= is_set ? set_in : ~set_in;
  }
  return lanes;
}

// Finds where each key of a tile goes. The whole block calls `rank_in_warps`, and then
// `offset_digits`.
struct Ranking {
  using WarpCounts = Vector<uint16_t, kDigitsPerThread>;
  using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  // This first counts each warp's keys with each digit, and then says where in the sorted tile they
  // begin.
  WarpCounts of_warps[kWarps][kMaxDigits / kDigitsPerThread];
  Scan::TempStorage scan;

  __device__ uint16_t& of_digit(uint32_t digit) {
    return reinterpret_cast<uint16_t*>(of_warps[threadIdx.x / kWarpSize])[digit];
  }

  // Ranks each key among the keys of its warp that have its digit.
  template <class Key, int KeysPerThread>
  __device__ void rank_in_warps(const Pass<Key, KeysPerThread>& pass,
                                const Key (&keys)[KeysPerThread],
                                uint32_t (&ranks)[KeysPerThread]) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    for (uint32_t group = lane; group < pass.num_groups; group += kWarpSize) {
      of_warps[threadIdx.x / kWarpSize][group] = {};
    }
#pragma unroll
    for (int i = 0; i < KeysPerThread; ++i) {
      const uint32_t digit = pass.digit_of(keys[i]), peers = lanes_with(digit, pass.mask);
      __syncwarp();
      ranks[i] = of_digit(digit) + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (peers >> lane == 1) of_digit(digit) = ranks[i] + 1;
    }
    __syncthreads();
  }

  // Returns, for each of this thread's digits, how far its keys move from their positions in the
  // sorted tile. `before` and `totals` count them in the earlier tiles, and in all.
  __device__ Counts offset_digits(bool has_digits, const Counts& before, const Counts& totals) {
    // Four counts of 16 bits add up as one number of 64.
    uint64_t in_warps[kWarps], in_tile = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      in_warps[warp] = has_digits ? bit_cast<uint64_t>(of_warps[warp][threadIdx.x]) : 0;
      in_tile += in_warps[warp];
    }
    // One scan serves the tile, in the low half, and the whole input, in the high half.
    uint64_t starts[kDigitsPerThread];
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) {
      starts[i] = uint64_t{totals.at[i]} << 32 | bit_cast<WarpCounts>(in_tile).at[i];
    }
    Scan(scan).ExclusiveSum(starts, starts);

    Counts moves;
    WarpCounts starts_in_tile;
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) {
      starts_in_tile.at[i] = starts[i];
      moves.at[i] = (starts[i] >> 32) + before.at[i] - starts_in_tile.at[i];
    }
    uint64_t next = bit_cast<uint64_t>(starts_in_tile);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (has_digits) of_warps[warp][threadIdx.x] = bit_cast<WarpCounts>(next);
      next += in_warps[warp];
    }
    return moves;
  }
};

// Counts this thread's digits in the tiles before the block's own, and in all. The whole block
// calls this, and may then reuse `counts`.
template <class Key, int KeysPerThread>
__device__ void count_all(const Pass<Key, KeysPerThread>& pass, Counts (&counts)[2][kThreads],
                          Counts& before, Counts& totals) {
  counts[0][threadIdx.x] = counts[1][threadIdx.x] = {};
  __syncthreads();
  constexpr int kInFlight = 16;
  const int size = pass.keys.size, start = pass.tile_start();
  for (int first = threadIdx.x; first < size; first += kInFlight * kThreads) {
    int64_t wide[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) wide[i] = pass.keys[min(first + i * kThreads, size - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int position = first + i * kThreads;
      uint32_t* of_digits = reinterpret_cast<uint32_t*>(counts[position >= start]);
      if (position < size) atomicAdd(of_digits + pass.digit_of(pass.clamped(wide[i])), 1);
    }
  }
  __syncthreads();
  before = counts[0][threadIdx.x];
  totals = Plus{}(before, counts[1][threadIdx.x]);
  __syncthreads();
}

template <class Key, class Value, int KeysPerThread>
__global__ __launch_bounds__(kThreads, sizeof(Key) + sizeof(Value) > 8 ? 2 : 3) void scatter_kernel(
    const __grid_constant__ Pass<Key, KeysPerThread> pass) {
  __shared__ Counts moves[kThreads];
  __shared__ union {
    Counts counts[2][kThreads];
    Ranking ranking;
    Key keys[kThreads * KeysPerThread];
    Value values[kThreads * KeysPerThread];
  } shared;

  Key keys[KeysPerThread];
  pass.load(keys);
  const bool has_digits = threadIdx.x < pass.num_groups;
  Counts before = {}, totals = {};
  if (!pass.has_count_kernel()) {
    count_all(pass, shared.counts, before, totals);
  } else if (has_digits && pass.num_tiles > kMaxTilesWithoutScan) {
    before = pass.counts_at(blockIdx.x, threadIdx.x);
    totals = pass.counts_at(pass.num_tiles, threadIdx.x);
  } else if (has_digits) {
#pragma unroll 4
    for (uint32_t tile = 0; tile < pass.num_tiles; ++tile) {
      if (tile == blockIdx.x) before = totals;
      totals = Plus{}(totals, pass.counts_at(tile, threadIdx.x));
    }
  }

  uint32_t ranks[KeysPerThread];
  shared.ranking.rank_in_warps(pass, keys, ranks);
  moves[threadIdx.x] = shared.ranking.offset_digits(has_digits, before, totals);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) {
    ranks[i] += shared.ranking.of_digit(pass.digit_of(keys[i]));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) shared.keys[ranks[i]] = keys[i];

  // These loads are in flight while the keys move.
  const int size = pass.tile_size();
  Value values[KeysPerThread];
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) {
    const int64_t position = pass.tile_start() + pass.index_of(i);
    const bool is_given = pass.values && pass.index_of(i) < size;
    values[i] = is_given ? __ldg(static_cast<const Value*>(pass.values) + position) : position;
  }
  __syncthreads();

  uint32_t targets[KeysPerThread];
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) {
    const int rank = i * kThreads + threadIdx.x;
    const Key key = shared.keys[rank];
    targets[i] = rank + reinterpret_cast<const uint32_t*>(moves)[pass.digit_of(key)];
    if (rank < size) pass.sorted_keys[targets[i]] = key;
  }
  if (!pass.sorted_values) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) shared.values[ranks[i]] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < KeysPerThread; ++i) {
    const int rank = i * kThreads + threadIdx.x;
    if (rank < size) static_cast<Value*>(pass.sorted_values)[targets[i]] = shared.values[rank];
  }
}

template <class Key, class Value, int KeysPerThread>
cudaError_t run_pass(const Pass<Key, KeysPerThread>& pass, cudaStream_t stream) {
  const Grid tiles = {pass.num_tiles, kThreads};
  cudaError_t status = cudaSuccess;
  if (pass.has_count_kernel())
    status = launch(count_kernel<Key, KeysPerThread>, tiles, stream, pass);
  if (!status && pass.num_tiles > kMaxTilesWithoutScan) {
    status = launch(scan_kernel<Key, KeysPerThread>, {pass.num_groups, kThreads}, stream, pass);
  }
  return status ? status : launch(scatter_kernel<Key, Value, KeysPerThread>, tiles, stream, pass);
}

template <class Key, class Value, int KeysPerThread>
cudaError_t sort_in_tiles(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  const SortArgs& args = call.args;
  const int64_t size = args.keys.size;
  const int max_bits = args.fits_l2 ? kMaxDigitBits : kUncachedDigitBits;
  const int num_passes = std::max<int>(ceil_div(args.end_bit - args.begin_bit, max_bits), 1);
  Pass<Key, KeysPerThread> pass = {args.keys, args.values};
  pass.num_tiles = ceil_div(size, pass.kTileSize);

  // The scratch is the counts, and then spare buffers for the keys and for the values.
  const size_t counts_bytes = (pass.num_tiles + size_t{1}) * sizeof(uint32_t) << max_bits;
  const size_t num_spare = num_passes > 1 ? size_t{pass.num_tiles} * pass.kTileSize : 0;
  if (!call.scratch) {
    const size_t item_bytes = sizeof(Key) + (args.sorted_values ? sizeof(Value) : 0);
    *call.scratch_bytes = counts_bytes + num_spare * item_bytes;
    return cudaSuccess;
  }
  pass.counts = static_cast<Counts*>(call.scratch);
  Key* spare_keys = reinterpret_cast<Key*>(static_cast<char*>(call.scratch) + counts_bytes);
  void* spare_values = args.sorted_values ? spare_keys + num_spare : nullptr;

  pass.shift = args.begin_bit;
  for (int passes_left = num_passes; passes_left > 0; --passes_left) {
    const int num_bits = (args.end_bit - pass.shift) / passes_left;
    pass.mask = (1 << num_bits) - 1;
    pass.num_groups = pass.mask / kDigitsPerThread + 1;
    pass.sorted_keys = passes_left % 2 ? static_cast<Key*>(args.sorted_keys) : spare_keys;
    pass.sorted_values = passes_left % 2 ? args.sorted_values : spare_values;
    if (const cudaError_t failure = run_pass<Key, Value>(pass, stream)) return failure;
    pass.keys = {reinterpret_cast<char*>(pass.sorted_keys), sizeof(Key), size, sizeof(Key) == 8};
    pass.values = pass.sorted_values;
    pass.shift += num_bits;
  }
  return cudaSuccess;
}

template <class Key, class Value>
cudaError_t sort(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  return call.args.is_short ? sort_in_tiles<Key, Value, kFewKeysPerThread>(call, stream)
                            : sort_in_tiles<Key, Value, kManyKeysPerThread>(call, stream);
}

}  // namespace

extern "C" cudaError_t serrate_sort(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  const bool is_wide = call.args.has_wide_values;
  if (call.args.has_wide_keys) {
    return (is_wide ? sort<int64_t, uint64_t> : sort<int64_t, uint32_t>)(call, stream);
  }
  return (is_wide ? sort<int32_t, uint64_t> : sort<int32_t, uint32_t>)(call, stream);
}

}  // namespace serrate
