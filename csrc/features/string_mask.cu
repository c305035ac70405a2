// fused_string_mask: 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.
//
// Comparing strings is dear, and few match. So a block sieves its strings, in three steps:
//   1. Where no mask has a string's length, its bytes are not even read.
//   2. Its length and its last eight bytes pick a slot. If a mask has that slot, it is a *suspect*.
//      So is whatever is awkward to read: a string at the tensor's edge, or with bad offsets.
//   3. A warp queues its suspects until each lane has one, and compares them with the slot's masks.
// Masks such as "" and "null" match often, so a slot holds one that short whole, and step 2
// decides. Memory limits the speed as long as suspects are rare.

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

// Negative, zero or positive, for strings of one length. Reads N words at a time.
template <int N>
__device__ int compare_bytes(const String& left, const String& right) {
#pragma unroll 1
  for (int64_t done = 0; done < left.length; done += N * kWordBytes) {
    const Words<N> lefts = left.words<N>(done), rights = right.words<N>(done);
    uint64_t mine = 0, theirs = 0;
    int word = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) {
      if (lefts.at[i] != rights.at[i]) mine = lefts.at[i], theirs = rights.at[i], word = i;
    }
    if (mine == theirs) continue;
    const int byte = (__ffsll(mine ^ theirs) - 1) / 8;
    if (done + word * kWordBytes + byte >= left.length) break;
    return uint8_t(mine >> 8 * byte) - uint8_t(theirs >> 8 * byte);
  }
  return 0;
}

// In the order of the masks.
__device__ int64_t compare(const String& left, const String& right) {
  if (left.length != right.length) return left.length - right.length;
  return left.length <= kWordBytes ? compare_bytes<1>(left, right) : compare_bytes<3>(left, right);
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
  // The key of one of them that is shorter than a word, and so told by it from any other string.
  unsigned long long short_keys[kSlots];

  __device__ static uint32_t length_bit(uint32_t length) { return 1u << length % 32; }

  // The last bytes of a string, at most eight, at the top. Below eight, the length fills the rest.
  __device__ static uint64_t key_of(uint64_t last_word, uint32_t length) {
    const int num_bits = 8 * min(length, uint32_t{kWordBytes});
    const auto top = [](int count) { return __funnelshift_rc(0, ~0u, count); };
    const auto halves = bit_cast<uint2>(last_word);
    const uint32_t low = (halves.x & top(max(num_bits - 32, 0))) + length;
    return bit_cast<uint64_t>(uint2{low, halves.y & top(num_bits)});
  }

  __device__ static uint32_t slot_of(uint64_t key) {
    return (uint32_t(key) * 0x9e3779b1 + uint32_t(key >> 32) * 0x85ebca6b) >> (32 - kSlotBits);
  }

  // Called by the whole block.
  __device__ void build(const StringMasks& column) {
    const uint32_t num_masks = column.masks.size;
    const bool is_clogged = num_masks > 2 * kSlots;
#pragma unroll
    for (uint32_t slot = 0; slot < kSlots; slot += kTileThreads) {
      firsts[slot + threadIdx.x] = is_clogged ? 0 : num_masks;
      ends[slot + threadIdx.x] = is_clogged ? num_masks : 0;
      short_keys[slot + threadIdx.x] = ~0ull;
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
      const uint64_t key = key_of(mask.word(mask.length - kWordBytes), mask.length);
      const uint32_t slot = slot_of(key);
      if (mask.length < kWordBytes) atomicMin(&short_keys[slot], key);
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

// The strings whose loads a thread has in flight.
constexpr int kBatch = 4;

// One warp's. All of its lanes call each function.
class Suspects {
 public:
  struct alignas(4) Suspect {
    uint16_t position, slot;
  };

  __device__ Suspects() {
    __shared__ Suspect queues[kTileThreads / kWarpSize][(kBatch + 1) * kWarpSize];
    queue_ = queues[threadIdx.x / kWarpSize];
  }

  __device__ int size() const { return size_; }

  __device__ void push_if(bool is_suspect, Suspect suspect) {
    const uint32_t lanes = __ballot_sync(kWholeWarp, is_suspect);
    if (is_suspect) queue_[size_ + __popc(lanes & ((1u << lane()) - 1))] = suspect;
    size_ += __popc(lanes);
  }

  // Hands one to each lane, as far as they go.
  template <class Use>
  __device__ void pop(Use use) {
    __syncwarp();
    if (lane() < size_) use(queue_[size_ - 1 - lane()]);
    size_ = max(size_ - kWarpSize, 0);
    __syncwarp();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  Suspect* queue_;
  int size_ = 0;
};

struct StringMask {
  using Tile = features::Tile<8, 4>;  // on an H100, 4 and 16 strings took a tenth longer

  __device__ static void run(const Tile& tile, const StringMasks& column) {
    __shared__ Sieve sieve;
    sieve.build(column);
    Suspects suspects;
    const int per_thread = ceil_div(tile.size, kTileThreads);
#pragma unroll 1
    for (int first = 0; first < per_thread; first += kBatch) {
      if (column.strings.has_int64_offsets) {
        sift<int64_t>(tile, first, column.strings.text, sieve, suspects);
      } else {
        sift<int32_t>(tile, first, column.strings.text, sieve, suspects);
      }
      while (suspects.size() >= (first + kBatch < per_thread ? kWarpSize : 1)) {
        suspects.pop([&](Suspects::Suspect suspect) {
          const Span offsets = column.strings.offsets(tile, suspect.position);
          if (sieve.holds(column.strings.between(offsets), suspect.slot, column))
            tile.results<float>()[suspect.position] = 0;
        });
      }
    }
  }

  template <class Offset>
  __device__ static void sift(const Tile& tile, int first, const Text& text, const Sieve& sieve,
                              Suspects& suspects) {
    Offset starts[kBatch], ends[kBatch];
    const char* address = tile.input + uint32_t(tile.position(first)) * tile.stride_bytes;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, address += kTileThreads * tile.stride_bytes) {
      starts[i] = load_or_zeros<Offset>(tile.has(first + i), address);
      ends[i] = load_or_zeros<Offset>(tile.has(first + i), address + tile.stride_bytes);
    }

    uint32_t lengths[kBatch];
    bool is_awkward[kBatch], has_a_masks_length[kBatch];
    Fetched<1> tails[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t length = uint64_t(ends[i]) - uint64_t(starts[i]);
      const bool is_inside = starts[i] >= 0 && length <= UINT32_MAX && ends[i] >= 2 * kWordBytes &&
                             ends[i] <= text.size - kWordBytes;
      lengths[i] = length;
      is_awkward[i] = !is_inside && length > 0;
      has_a_masks_length[i] = sieve.length_bits & Sieve::length_bit(length);
      tails[i] =
          text.fetch_inside<1>(is_inside && has_a_masks_length[i], uint64_t(ends[i]) - kWordBytes);
    }

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t key = Sieve::key_of(tails[i].cut().at[0], lengths[i]);
      const uint32_t slot = Sieve::slot_of(key);
      const bool may_match = !is_awkward[i] && has_a_masks_length[i] && sieve.ends[slot] > 0;
      const bool is_match = may_match && lengths[i] < kWordBytes && sieve.short_keys[slot] == key;
      const int position = tile.position(first + i);
      if (position < tile.size)
        store_streaming(tile.results<float>() + position, is_match ? 0.0f : 1.0f);
      suspects.push_if(position < tile.size && (is_awkward[i] || may_match != is_match),
                       {uint16_t(position), uint16_t(is_awkward[i] ? Sieve::kAnySlot : slot)});
    }
  }
};

}  // namespace

extern "C" cudaError_t serrate_string_mask(const ColumnsArgs<StringMasks>& args,
                                           cudaStream_t stream) {
  return launch_columns<StringMask>(args, stream);
}

}  // namespace serrate::features
