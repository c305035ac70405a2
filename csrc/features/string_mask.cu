// fused_string_mask: 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.
//
// Comparing strings is dear, and few match. So a block sieves its strings, in three steps:
//   1. Where no mask has a string's length, its bytes are not even read.
//   2. Its length and its last eight bytes pick a slot. If a mask has that slot, it is a *suspect*.
//      So is whatever is awkward to read: a string at the tensor's edge, or with bad offsets.
//   3. The suspects are queued, so that they fill whole warps, and compared with the slot's masks.
// Memory limits the speed as long as suspects are rare.

#include "features/columns.cuh"
#include "features/sorted.cuh"
#include "features/strings.cuh"

namespace serrate::features {

struct StringMasks {
  Strings strings;
  Text mask_text;
  Sorted masks;  // int64 offsets into that, and one more for the end; by length, then by bytes

  __device__ StringMasks of_column(uint32_t column) const {
    return {strings, mask_text, masks.of_column(column)};
  }

  __device__ String mask(uint32_t index) const {
    return String::between(mask_text, {masks.at<int64_t>(index), masks.at<int64_t>(index + 1)});
  }
};

static_assert(sizeof(StringMasks) == 64);

namespace {

// Negative, zero or positive, in the order of the masks.
__device__ int64_t compare(const String& left, const String& right) {
  if (left.length != right.length) return left.length - right.length;
  constexpr int kBatch = 3;
#pragma unroll 1
  for (int64_t done = 0; done < left.length; done += kBatch * kWordBytes) {
    const Words<kBatch> lefts = left.words<kBatch>(done), rights = right.words<kBatch>(done);
    uint64_t mine = 0, theirs = 0;
    int word = 0;
#pragma unroll
    for (int i = kBatch - 1; i >= 0; --i) {
      if (lefts.at[i] != rights.at[i]) mine = lefts.at[i], theirs = rights.at[i], word = i;
    }
    if (mine == theirs) continue;
    const int byte = (__ffsll(mine ^ theirs) - 1) / 8;
    if (done + word * kWordBytes + byte >= left.length) break;
    return uint8_t(mine >> 8 * byte) - uint8_t(theirs >> 8 * byte);
  }
  return 0;
}

// In shared memory. Its atomics take a minimum, a maximum or a union, so their order is no matter.
struct Sieve {
  static constexpr int kSlotBits = 10;
  static constexpr uint32_t kSlots = 1 << kSlotBits;
  static constexpr uint32_t kAnySlot = kSlots;

  uint32_t length_bits;
  // The masks of a slot are among those from its first to its end.
  uint32_t firsts[kSlots + 1];
  uint32_t ends[kSlots + 1];

  __device__ static uint32_t length_bit(uint32_t length) { return 1u << length % 32; }

  __device__ static uint32_t slot_of(uint64_t last_word, uint32_t length) {
    const int num_bits = 8 * min(length, uint32_t{kWordBytes});
    const auto top = [](int count) { return __funnelshift_rc(0, ~0u, count); };
    const uint32_t low = uint32_t(last_word) & top(max(num_bits - 32, 0));
    const uint32_t high = uint32_t(last_word >> 32) & top(num_bits);
    return (low * 0x9e3779b1 + high * 0x85ebca6b + length * 0xc2b2ae35) >> (32 - kSlotBits);
  }

  // Called by the whole block.
  __device__ void build(const StringMasks& column) {
    const uint32_t num_masks = column.masks.size;
    const bool is_clogged = num_masks > 2 * kSlots;
#pragma unroll
    for (uint32_t slot = 0; slot < kSlots; slot += kTileThreads) {
      firsts[slot + threadIdx.x] = is_clogged ? 0 : num_masks;
      ends[slot + threadIdx.x] = is_clogged ? num_masks : 0;
    }
    if (threadIdx.x == 0) {
      length_bits = is_clogged ? ~0u : 0;
      firsts[kAnySlot] = 0, ends[kAnySlot] = num_masks;
    }
    __syncthreads();
    if (is_clogged) return;
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < num_masks; index += kTileThreads) {
      const String mask = column.mask(index);
      const uint32_t slot = slot_of(mask.word(mask.length - kWordBytes), mask.length);
      atomicOr(&length_bits, length_bit(mask.length));
      atomicMin(&firsts[slot], index);
      atomicMax(&ends[slot], index + 1);
    }
    __syncthreads();
  }

  __device__ bool holds(const String& string, uint32_t slot, const StringMasks& column) const {
    for (uint32_t low = firsts[slot], high = ends[slot]; low < high;) {
      const uint32_t middle = (low + high) / 2;
      const int64_t order = compare(string, column.mask(middle));
      if (order == 0) return true;
      if (order < 0) high = middle;
      if (order > 0) low = middle + 1;
    }
    return false;
  }
};

struct StringMask {
  using Tile = features::Tile<4>;  // 8 took up to a tenth longer on an H100
  static constexpr int N = Tile::kPerThread;

  // Their order differs from run to run, but no result depends on it.
  struct Suspects {
    uint32_t size;
    struct alignas(4) {
      uint16_t position, slot;
    } at[Tile::kSize];
  };

  __device__ static void run(const Tile& tile, const StringMasks& column) {
    __shared__ Sieve sieve;
    __shared__ Suspects suspects;
    if (threadIdx.x == 0) suspects.size = 0;
    sieve.build(column);
    tile.write<float>([](int) { return 1.0f; });
    if (column.strings.has_int64_offsets) {
      sift<int64_t>(tile, column.strings.text, sieve, suspects);
    } else {
      sift<int32_t>(tile, column.strings.text, sieve, suspects);
    }
    __syncthreads();
    for (uint32_t next = threadIdx.x; next < suspects.size; next += kTileThreads) {
      const auto [position, slot] = suspects.at[next];
      const String string = column.strings.between(column.strings.offsets(tile, position));
      if (sieve.holds(string, slot, column)) tile.results<float>()[position] = 0;
    }
  }

  template <class Offset>
  __device__ static void sift(const Tile& tile, const Text& text, const Sieve& sieve,
                              Suspects& suspects) {
    Offset starts[N], ends[N];
    const char* address = tile.input + threadIdx.x * tile.stride_bytes;
#pragma unroll
    for (int i = 0; i < N; ++i, address += kTileThreads * tile.stride_bytes) {
      starts[i] = load_or_zeros<Offset>(tile.has(i), address);
      ends[i] = load_or_zeros<Offset>(tile.has(i), address + tile.stride_bytes);
    }

    uint32_t lengths[N];
    bool is_awkward[N], is_read[N];
    Fetched<1> tails[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint64_t length = uint64_t(ends[i]) - uint64_t(starts[i]);
      lengths[i] = length;
      is_awkward[i] = starts[i] < 0 || length > UINT32_MAX || ends[i] < 2 * kWordBytes ||
                      ends[i] > text.size - kWordBytes;
      is_read[i] = !is_awkward[i] && sieve.length_bits & Sieve::length_bit(length);
      tails[i] = text.fetch_inside<1>(is_read[i], uint64_t(ends[i]) - kWordBytes);
    }

    uint16_t slots[N];
    bool is_suspect[N];
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t slot = Sieve::slot_of(tails[i].cut().at[0], lengths[i]);
      slots[i] = is_awkward[i] ? Sieve::kAnySlot : slot;
      is_suspect[i] = (is_awkward[i] & tile.has(i)) | (is_read[i] & (sieve.ends[slot] > 0));
      count += is_suspect[i];
    }
    if (count == 0) return;
    uint32_t place = atomicAdd(&suspects.size, count);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (is_suspect[i]) suspects.at[place++] = {uint16_t(tile.position(i)), slots[i]};
    }
  }
};

}  // namespace

extern "C" cudaError_t serrate_string_mask(const ColumnsArgs<StringMasks>& args,
                                           cudaStream_t stream) {
  return launch_columns<StringMask>(args, stream);
}

}  // namespace serrate::features
