// Strings that lie back to back in a tensor of bytes, read eight bytes at a time.
#pragma once

#include "common/access.cuh"
#include "common/indices.cuh"

namespace serrate::features {

constexpr int kWordBytes = sizeof(uint64_t);

// Little-endian.
template <int N>
struct Words {
  uint64_t at[N];
};

// The aligned words around N others. Nothing waits for their loads until they are cut.
template <int N>
struct Fetched {
  uint2 aligned[N + 1];
  uint32_t skipped;  // bytes

  __device__ Words<N> cut() const {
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

struct Text {
  const uint8_t* bytes;
  int64_t size;

  // Reads nothing unless `is_wanted`. The aligned words must then lie inside the tensor.
  // Neighbouring strings share them through the L1 cache.
  template <int N>
  __device__ Fetched<N> fetch_inside(bool is_wanted, uint64_t position) const {
    const uintptr_t address = uintptr_t(bytes) + position;
    Fetched<N> fetched;
    fetched.skipped = address % kWordBytes;
    const auto* aligned = reinterpret_cast<const uint2*>(address - fetched.skipped);
#pragma unroll
    for (int i = 0; i <= N; ++i) fetched.aligned[i] = load_or_zeros<uint2>(is_wanted, aligned + i);
    return fetched;
  }

  // From any position on, with zeros outside the tensor.
  template <int N>
  __device__ Words<N> words(int64_t position) const {
    const int64_t first = position - (uintptr_t(bytes) + position) % kWordBytes;
    const bool is_inside = first >= 0 && first <= size - (N + 1) * kWordBytes;
    Fetched<N> fetched = fetch_inside<N>(is_inside, position);
    if (!is_inside) {
#pragma unroll
      for (int i = 0; i <= N; ++i)
        fetched.aligned[i] = bit_cast<uint2>(at_edge(first + i * kWordBytes));
    }
    return fetched.cut();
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
struct Span {
  int64_t start, end;
};

struct String {
  Text text;
  int64_t start;
  int64_t length;

  // Whatever the offsets hold, it lies inside the text.
  __device__ static String between(const Text& text, Span offsets) {
    const int64_t start = clamp(offsets.start, text.size);
    return {text, start, min(max(offsets.end, start), text.size) - start};
  }

  // Past the string's end, these hold the next one's bytes.
  template <int N>
  __device__ Words<N> words(int64_t position) const {
    return text.words<N>(start + position);
  }

  __device__ uint64_t word(int64_t position) const { return words<1>(position).at[0]; }

  // Calls `use` with each whole word. Returns the bytes that remain, in a word of zeros.
  template <class Use>
  __device__ uint64_t for_each_word(Use use) const {
    constexpr int kBatch = 4;
    const auto first_bytes = [](uint64_t word, int count) {
      return word & ((uint64_t{1} << 8 * count) - 1);
    };
    // A short cut, unless the warp would have to go both ways.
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

// A column of strings. The items of its tiles are their offsets.
struct Strings {
  Text text;
  bool has_int64_offsets;

  // Past the tile's end, those of its last string.
  template <class Tile>
  __device__ Span offsets(const Tile& tile, int position) const {
    const char* address = tile.input + uint32_t(min(position, tile.size - 1)) * tile.stride_bytes;
    const Indices offsets = {address, tile.stride_bytes, 2, has_int64_offsets};
    return {offsets[0], offsets[1]};
  }

  __device__ String between(Span offsets) const { return String::between(text, offsets); }
};

static_assert(sizeof(Strings) == 24);

}  // namespace serrate::features
