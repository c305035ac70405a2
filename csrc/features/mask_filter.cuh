// A column's string masks, and a hash table that quickly rules out most strings that match none.
#pragma once

#include "features/sorted.cuh"
#include "features/strings.cuh"

namespace serrate::features {

struct StringMasks {  // [rust]
  Strings strings;
  Text mask_text;
  // Each mask's int64 offset into `mask_text`, followed by the last mask's end. The masks are
  // sorted by length, and then by their bytes.
  SortedList masks;

  __device__ StringMasks of_column(uint32_t column) const {
    return {strings, mask_text, masks.of_column(column)};
  }

  __device__ String mask(uint32_t index) const {
    return String::between(mask_text, {masks.at<int64_t>(index), masks.at<int64_t>(index + 1)});
  }
};

// Compares two strings of equal length as `memcmp` does, N words at a time.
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

// Compares two strings in the order in which the masks are sorted.
__device__ inline int64_t compare(const String& left, const String& right) {
  if (left.length != right.length) return left.length - right.length;
  return left.length <= kWordBytes ? compare_bytes<1>(left, right) : compare_bytes<3>(left, right);
}

// The hash table, which lives in shared memory. Its atomics take a minimum, a maximum or a union,
// so their order does not matter.
struct MaskFilter {
  static constexpr int kSlotBits = 10;
  static constexpr uint32_t kSlots = 1 << kSlotBits;
  static constexpr uint32_t kAnySlot = kSlots;

  uint32_t length_bits;
  // The masks that hash to a slot have indices in firsts[slot]..ends[slot].
  uint32_t firsts[kSlots + 1];
  uint32_t ends[kSlots + 1];
  // The key of one mask in the slot that is shorter than a word. Such a key identifies its string.
  unsigned long long short_keys[kSlots];

  __device__ static uint32_t length_bit(uint32_t length) { return 1u << length % 32; }

  // A key has a string's last bytes, at most eight, in its high end, plus the string's length.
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

  // The whole block calls this.
  __device__ void build(const StringMasks& column) {
    const uint32_t num_masks = column.masks.size;
    const bool is_overfull = num_masks > 2 * kSlots;
#pragma unroll
    for (uint32_t slot = 0; slot < kSlots; slot += kTileThreads) {
      firsts[slot + threadIdx.x] = is_overfull ? 0 : num_masks;
      ends[slot + threadIdx.x] = is_overfull ? num_masks : 0;
      short_keys[slot + threadIdx.x] = ~0ull;
    }
    if (threadIdx.x == 0) {
      length_bits = is_overfull ? ~0u : 0;
      firsts[kAnySlot] = 0, ends[kAnySlot] = num_masks;
    }
    __syncthreads();
    if (is_overfull) return;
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

  // Whether the string equals one of the slot's masks.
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

}  // namespace serrate::features
