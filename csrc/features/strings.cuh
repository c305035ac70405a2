// Reads strings eight bytes at a time, from a tensor of bytes in which they lie back to back.
#pragma once

#include "common/access.cuh"
#include "common/indices.cuh"

namespace serrate::features {

constexpr int kWordBytes = sizeof(uint64_t);

// N consecutive little-endian words of a string.
template <int N>
struct Words {
  uint64_t at[N];
};

// The N + 1 aligned words that cover N unaligned ones. The thread does not wait for their loads
// until it calls `extract`.
template <int N>
struct AlignedWords {
  uint2 aligned[N + 1];
  uint32_t skipped;  // The bytes in front of the first unaligned word.

  __device__ Words<N> extract() const {
    Words<N> words;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint2 low = aligned[i], high = aligned[i + 1];
      const uint3 from = skipped < 4 ? uint3{low.x, low.y, high.x} : uint3{low.y, high.x, high.y};
      words.at[i] = bit_cast<uint64_t>(uint2{__funnelshift_r(from.x, from.y, 8 * skipped),
                                             __funnelshift_r(from.y, from.z, 8 * skipped)});
    }
    return words;
  }
};

// A contiguous tensor of bytes.
struct Text {  // [rust]
  const uint8_t* bytes;
  int64_t size;

  // Reads nothing unless `is_wanted`, in which case the aligned words must lie inside the tensor.
  // Neighbouring strings share those words through the L1 cache.
  template <int N>
  __device__ AlignedWords<N> fetch_inside(bool is_wanted, uint64_t position) const {
    const uintptr_t address = uintptr_t(bytes) + position;
    AlignedWords<N> fetched;
    fetched.skipped = address % kWordBytes;
    const auto* aligned = reinterpret_cast<const uint2*>(address - fetched.skipped);
#pragma unroll
    for (int i = 0; i <= N; ++i) fetched.aligned[i] = load_or_zeros<uint2>(is_wanted, aligned + i);
    return fetched;
  }

  // Reads N words from any position. Bytes outside the tensor read as zeros.
  template <int N>
  __device__ Words<N> words(int64_t position) const {
    const int64_t first = position - (uintptr_t(bytes) + position) % kWordBytes;
    const bool is_inside = first >= 0 && first <= size - (N + 1) * kWordBytes;
    AlignedWords<N> fetched = fetch_inside<N>(is_inside, position);
    if (!is_inside) {
#pragma unroll
      for (int i = 0; i <= N; ++i)
        fetched.aligned[i] = bit_cast<uint2>(at_edge(first + i * kWordBytes));
    }
    return fetched.extract();
  }

 private:
  __device__ uint64_t at_edge(int64_t first) const {
    if (first >= 0 && first + kWordBytes <= size) return load<uint64_t>(bytes + first);
    uint64_t word = 0;
#pragma unroll 1
    for (int64_t at = max(first, int64_t{0}); at < min(first + kWordBytes, size); ++at)
      word |= uint64_t{load<uint8_t>(bytes + at)} << 8 * int(at - first);
    return word;
  }
};

// A string's two offsets, as the user gave them.
struct OffsetPair {
  int64_t start, end;
};

struct String {
  Text text;
  int64_t start;
  int64_t length;

  // Clamps the offsets, so that the string lies inside the text whatever they hold.
  __device__ static String between(const Text& text, OffsetPair offsets) {
    const int64_t start = clamp(offsets.start, text.size);
    return {text, start, min(max(offsets.end, start), text.size) - start};
  }

  // Past the string's end, the words hold the bytes of the next string.
  template <int N>
  __device__ Words<N> words(int64_t position) const {
    return text.words<N>(start + position);
  }

  __device__ uint64_t word(int64_t position) const { return words<1>(position).at[0]; }

  // Calls `use` with each whole word, and returns the remaining bytes, padded with zeros.
  template <class Use>
  __device__ uint64_t for_each_word(Use use) const {
    constexpr int kBatch = 4;
    const auto first_bytes = [](uint64_t word, int count) {
      return word & ((uint64_t{1} << 8 * count) - 1);
    };
    // Short strings take a fast path, but only if the warp does not diverge over it.
    if (__all_sync(__activemask(), length < kWordBytes)) return first_bytes(word(0), length);
#pragma unroll 1
    for (int64_t position = 0;; position += kBatch * kWordBytes) {
      const Words<kBatch> batch = words<kBatch>(position);
      const int left = min(length - position, int64_t{kBatch * kWordBytes});
      uint64_t rest = batch.at[0];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (left < (i + 1) * kWordBytes) break;
        use(batch.at[i]);
        rest = batch.at[(i + 1) % kBatch];
      }
      if (length - position <= kBatch * kWordBytes) return first_bytes(rest, left % kWordBytes);
    }
  }
};

// A column of strings. The items of its tiles are the strings' offsets.
struct Strings {  // [rust]
  Text text;
  bool has_int64_offsets;

  // A position past the tile's end gets the offsets of its last string.
  template <class Tile>
  __device__ OffsetPair offsets(const Tile& tile, int position) const {
    const char* address = tile.input + uint32_t(min(position, tile.size - 1)) * tile.stride_bytes;
    const Indices offsets = {address, tile.stride_bytes, 2, has_int64_offsets};
    return {offsets[0], offsets[1]};
  }

  __device__ String between(OffsetPair offsets) const { return String::between(text, offsets); }
};

}  // namespace serrate::features
