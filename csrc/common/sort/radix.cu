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
// If the list has segments, `segments.cuh` makes the tiles, and each key stays in its segment.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "common/access.cuh"
#include "common/indices.cuh"
#include "common/launch.cuh"
#include "common/sort/segments.cuh"

namespace serrate {

constexpr int kMaxDigitBits = 10;  // [rust: u32]

struct SortArgs {      // [rust]
  Indices keys;        // There are fewer than 2^32.
  const void* values;  // They are contiguous. Null stands for the keys' positions.
  void* sorted_keys;
  void* sorted_values;    // Null sorts the keys alone.
  SortSegments segments;  // They need int32 keys, whose bits then count from a segment's lowest.
  int32_t begin_bit;      // [rust: u32]
  int32_t end_bit;        // [rust: u32]
  bool has_wide_keys;     // Whether `sorted_keys` are int64. If not, keys are clamped to int32.
  bool has_wide_values;
  bool is_short;  // A short list gets smaller tiles, so that it still fills the GPU.
  bool fits_l2;
};

namespace {

// These were chosen on an H100.
constexpr int kThreads = 256;
constexpr int kManyKeysPerThread = 16;
constexpr int kFewKeysPerThread = 4;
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

template <class KeyType, int KeysPerThread, bool HasSegments>
struct Pass {
  using Key = KeyType;
  static constexpr int kKeysPerThread = KeysPerThread;
  static constexpr bool kHasSegments = HasSegments;
  static constexpr int kTileSize = kThreads * KeysPerThread;
  static_assert(kTileSize <= UINT16_MAX);
  static constexpr Key kLargest = static_cast<Key>(~0ull >> (65 - 8 * sizeof(Key)));

  Indices keys;
  const void* values;
  Key* sorted_keys;
  void* sorted_values;
  Counts* counts;         // `[num_tiles + 1, num_groups]`, with the totals last.
  const SortTile* tiles;  // Only a list with segments has these.
  Key missing_key;
  uint32_t num_tiles;
  uint32_t num_groups;  // A group has kDigitsPerThread digits.
  uint32_t shift;
  uint32_t mask;

  __host__ __device__ bool has_count_kernel() const {
    return KeysPerThread == kManyKeysPerThread || num_tiles > kMaxTilesWithoutCount;
  }

  __host__ __device__ bool has_scan_kernel() const {
    return HasSegments || num_tiles > kMaxTilesWithoutScan;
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

  __device__ SortTile own_tile() const {
    if (HasSegments) return tiles[blockIdx.x];
    const uint32_t start = blockIdx.x * kTileSize;
    return {start, min(uint32_t(keys.size) - start, kTileSize), 0, 0, num_tiles};
  }

  // A warp has consecutive keys, 32 at a time.
  __device__ static int index_of(int item) {
    return (threadIdx.x / kWarpSize * KeysPerThread + item) * kWarpSize + threadIdx.x % kWarpSize;
  }

  // A tile is filled up with keys that stay behind all others.
  __device__ void load(const SortTile& tile, Key (&items)[KeysPerThread]) const {
    const int size = tile.size;
    const Key* first = reinterpret_cast<const Key*>(keys.data) + tile.start;
    const bool are_packed = keys.stride_bytes == sizeof(Key) && keys.is_int64 == (sizeof(Key) == 8);
    if (are_packed && size == kTileSize) {
#pragma unroll
      for (int i = 0; i < KeysPerThread; ++i) items[i] = relative(tile, __ldg(first + index_of(i)));
    } else {
      int64_t wide[KeysPerThread];
#pragma unroll
      for (int i = 0; i < KeysPerThread; ++i) {
        wide[i] = keys[tile.start + min(index_of(i), size - 1)];
      }
#pragma unroll
      for (int i = 0; i < KeysPerThread; ++i) {
        items[i] = index_of(i) < size ? relative(tile, clamped(wide[i])) : kLargest;
      }
    }
  }

  // Within a segment, keys count from its lowest, and a missing one is the first beyond its range.
  __device__ static Key relative(const SortTile& tile, Key key) {
    return HasSegments ? Key(min(uint32_t(key) - tile.lowest_key, tile.key_range)) : key;
  }

  __device__ Key restored(const SortTile& tile, Key key) const {
    return HasSegments && key == tile.key_range ? missing_key : key + Key(tile.lowest_key);
  }
};

template <class Pass>
__global__ __launch_bounds__(kThreads) void count_kernel(const __grid_constant__ Pass pass) {
  using Key = typename Pass::Key;
  __shared__ Counts counts[kThreads];
  counts[threadIdx.x] = {};
  const SortTile tile = pass.own_tile();
  Key keys[Pass::kKeysPerThread] = {};
  if (!Pass::kHasSegments || tile.size > 0) pass.load(tile, keys);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) {
    uint32_t* count = reinterpret_cast<uint32_t*>(counts) + pass.digit_of(keys[i]);
    if (pass.index_of(i) < tile.size) atomicAdd(count, 1);
  }
  __syncthreads();
  if (threadIdx.x < pass.num_groups) pass.counts_at(blockIdx.x, threadIdx.x) = counts[threadIdx.x];
}

// A block owns one group of digits, and a thread consecutive tiles.
template <class Pass>
__global__ __launch_bounds__(kThreads) void scan_kernel(const __grid_constant__ Pass pass) {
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
  template <class Pass>
  __device__ void rank_in_warps(const Pass& pass,
                                const typename Pass::Key (&keys)[Pass::kKeysPerThread],
                                uint32_t (&ranks)[Pass::kKeysPerThread]) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    for (uint32_t group = lane; group < pass.num_groups; group += kWarpSize) {
      of_warps[threadIdx.x / kWarpSize][group] = {};
    }
#pragma unroll
    for (int i = 0; i < Pass::kKeysPerThread; ++i) {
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
template <class Pass>
__device__ void count_all(const Pass& pass, Counts (&counts)[2][kThreads], Counts& before,
                          Counts& totals) {
  counts[0][threadIdx.x] = counts[1][threadIdx.x] = {};
  __syncthreads();
  constexpr int kInFlight = 16;
  const int size = pass.keys.size, start = blockIdx.x * pass.kTileSize;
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

template <class Pass, class Value>
constexpr int kBlocksPerSm = sizeof(typename Pass::Key) + sizeof(Value) > 8 ? 2 : 3;

template <class Pass, class Value>
__global__ __launch_bounds__(kThreads, (kBlocksPerSm<Pass, Value>)) void scatter_kernel(
    const __grid_constant__ Pass pass) {
  using Key = typename Pass::Key;
  __shared__ Counts moves[kThreads];
  __shared__ union {
    Counts counts[2][kThreads];
    Ranking ranking;
    Key keys[kThreads * Pass::kKeysPerThread];
    Value values[kThreads * Pass::kKeysPerThread];
  } shared;

  SortTile tile = pass.own_tile();
  if (Pass::kHasSegments && tile.size == 0) return;
  Key keys[Pass::kKeysPerThread];
  pass.load(tile, keys);
  const bool has_digits = threadIdx.x < pass.num_groups;
  Counts before = {}, totals = {};
  if (!pass.has_count_kernel()) {
    count_all(pass, shared.counts, before, totals);
  } else if (has_digits && pass.has_scan_kernel()) {
    const Counts earlier =
        Pass::kHasSegments ? pass.counts_at(tile.first_tile, threadIdx.x) : Counts{};
    before = pass.counts_at(blockIdx.x, threadIdx.x);
    totals = pass.counts_at(tile.end_tile, threadIdx.x);
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) {
      before.at[i] += tile.segment_start - earlier.at[i];
      totals.at[i] -= earlier.at[i];
    }
  } else if (has_digits) {
#pragma unroll 4
    for (uint32_t other = 0; other < pass.num_tiles; ++other) {
      if (other == blockIdx.x) before = totals;
      totals = Plus{}(totals, pass.counts_at(other, threadIdx.x));
    }
  }

  uint32_t ranks[Pass::kKeysPerThread];
  shared.ranking.rank_in_warps(pass, keys, ranks);
  moves[threadIdx.x] = shared.ranking.offset_digits(has_digits, before, totals);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) {
    ranks[i] += shared.ranking.of_digit(pass.digit_of(keys[i]));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) shared.keys[ranks[i]] = keys[i];

  tile = pass.own_tile();  // The ranking has had no registers to keep it in.
  // These loads are in flight while the keys move.
  const int size = tile.size;
  Value values[Pass::kKeysPerThread];
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) {
    const int64_t position = int64_t{tile.start} + pass.index_of(i);
    const bool is_given = pass.values && pass.index_of(i) < size;
    values[i] = is_given ? __ldg(static_cast<const Value*>(pass.values) + position) : position;
  }
  __syncthreads();

  uint32_t targets[Pass::kKeysPerThread];
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) {
    const int rank = i * kThreads + threadIdx.x;
    const Key key = shared.keys[rank];
    targets[i] = rank + reinterpret_cast<const uint32_t*>(moves)[pass.digit_of(key)];
    if (rank < size) pass.sorted_keys[targets[i]] = pass.restored(tile, key);
  }
  if (!pass.sorted_values) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) shared.values[ranks[i]] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Pass::kKeysPerThread; ++i) {
    const int rank = i * kThreads + threadIdx.x;
    if (rank < size) static_cast<Value*>(pass.sorted_values)[targets[i]] = shared.values[rank];
  }
}

template <class Pass, class Value>
cudaError_t run_pass(const Pass& pass, cudaStream_t stream) {
  const Grid tiles = {pass.num_tiles, kThreads};
  cudaError_t status = cudaSuccess;
  if (pass.has_count_kernel()) status = launch(count_kernel<Pass>, tiles, stream, pass);
  if (!status && pass.has_scan_kernel()) {
    status = launch(scan_kernel<Pass>, {pass.num_groups, kThreads}, stream, pass);
  }
  return status ? status : launch(scatter_kernel<Pass, Value>, tiles, stream, pass);
}

template <class Pass, class Value>
cudaError_t sort_in_tiles(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  using Key = typename Pass::Key;
  const SortArgs& args = call.args;
  const int64_t size = args.keys.size;
  const int max_bits = args.fits_l2 ? kMaxDigitBits : kUncachedDigitBits;
  const int num_passes = std::max<int>(ceil_div(args.end_bit - args.begin_bit, max_bits), 1);
  Pass pass = {args.keys, args.values};
  const int64_t num_segments = args.segments.starts.size;
  pass.num_tiles =
      num_segments ? size / pass.kTileSize + num_segments : ceil_div(size, pass.kTileSize);

  // The scratch is the counts, spare buffers for the keys and for the values, and the tiles.
  const size_t tiles_bytes = num_segments ? pass.num_tiles * sizeof(SortTile) : 0;
  const size_t counts_bytes = (pass.num_tiles + size_t{1}) * sizeof(uint32_t) << max_bits;
  const size_t num_spare = num_passes > 1 ? ceil_div(size, kWarpSize) * kWarpSize : 0;
  if (!call.scratch) {
    const size_t item_bytes = sizeof(Key) + (args.sorted_values ? sizeof(Value) : 0);
    *call.scratch_bytes = tiles_bytes + counts_bytes + num_spare * item_bytes;
    return cudaSuccess;
  }
  char* scratch = static_cast<char*>(call.scratch);
  pass.counts = reinterpret_cast<Counts*>(scratch);
  Key* spare_keys = reinterpret_cast<Key*>(scratch + counts_bytes);
  void* spare_values = args.sorted_values ? spare_keys + num_spare : nullptr;
  if (num_segments) {
    auto* tiles = reinterpret_cast<SortTile*>(scratch + *call.scratch_bytes - tiles_bytes);
    const cudaError_t failure = launch(tiles_kernel, {1, kMaxSortSegments}, stream, args.segments,
                                       uint32_t(size), uint32_t(pass.kTileSize), tiles);
    if (failure) return failure;
    pass.tiles = tiles, pass.missing_key = args.segments.missing_key;
  }

  pass.shift = args.begin_bit;
  for (int passes_left = num_passes; passes_left > 0; --passes_left) {
    const int num_bits = (args.end_bit - pass.shift) / passes_left;
    pass.mask = (1 << num_bits) - 1;
    pass.num_groups = pass.mask / kDigitsPerThread + 1;
    pass.sorted_keys = passes_left % 2 ? static_cast<Key*>(args.sorted_keys) : spare_keys;
    pass.sorted_values = passes_left % 2 ? args.sorted_values : spare_values;
    if (const cudaError_t failure = run_pass<Pass, Value>(pass, stream)) return failure;
    pass.keys = {reinterpret_cast<char*>(pass.sorted_keys), sizeof(Key), size, sizeof(Key) == 8};
    pass.values = pass.sorted_values;
    pass.shift += num_bits;
  }
  return cudaSuccess;
}

template <class Key, class Value, bool HasSegments>
cudaError_t sort(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  // Only a long list has segments.
  if constexpr (!HasSegments) {
    if (call.args.is_short) {
      return sort_in_tiles<Pass<Key, kFewKeysPerThread, false>, Value>(call, stream);
    }
  }
  return sort_in_tiles<Pass<Key, kManyKeysPerThread, HasSegments>, Value>(call, stream);
}

template <class Key, bool HasSegments = false>
cudaError_t sort_by(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  return call.args.has_wide_values ? sort<Key, uint64_t, HasSegments>(call, stream)
                                   : sort<Key, uint32_t, HasSegments>(call, stream);
}

}  // namespace

extern "C" cudaError_t serrate_sort(const WithScratch<SortArgs>& call, cudaStream_t stream) {
  if (call.args.segments.starts.size > 0) return sort_by<int32_t, true>(call, stream);
  return call.args.has_wide_keys ? sort_by<int64_t>(call, stream) : sort_by<int32_t>(call, stream);
}

}  // namespace serrate
