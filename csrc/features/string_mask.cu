// fused_string_mask: 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.
//
// The masks are in lexicographic order, and so are their *keys*: their first eight bytes, as a
// number. A thread searches those for its strings' keys, and reads on only where one is there.

#include "features/columns.cuh"
#include "features/sorted.cuh"
#include "features/strings.cuh"

namespace serrate::features {

struct StringMasks {
  Strings strings;
  Text mask_text;
  Sorted masks;  // int64 offsets into that, with one more for the end

  __device__ StringMasks of_column(uint32_t column) const {
    return {strings, mask_text, masks.of_column(column)};
  }

  __device__ String mask(uint32_t index) const {
    return String::between(mask_text, {masks.at<int64_t>(index), masks.at<int64_t>(index + 1)});
  }
};

static_assert(sizeof(StringMasks) == 64);

namespace {

// Orders as its bytes do.
__device__ uint64_t big_endian(uint64_t word) {
  const auto halves = bit_cast<uint2>(word);
  return bit_cast<uint64_t>(
      uint2{__byte_perm(halves.y, 0, 0x0123), __byte_perm(halves.x, 0, 0x0123)});
}

__device__ uint64_t key_of(const String& string) {
  return big_endian(first_bytes(string.word(0), string.length));
}

// Negative, zero or positive, for strings with equal keys.
__device__ int64_t compare_rest(const String& left, const String& right) {
  const int64_t common = min(left.length, right.length);
#pragma unroll 1
  for (int64_t position = kWordBytes; position < common; position += kWordBytes) {
    const uint64_t a = first_bytes(left.word(position), common - position);
    const uint64_t b = first_bytes(right.word(position), common - position);
    if (a != b) return big_endian(a) < big_endian(b) ? -1 : 1;
  }
  return left.length - right.length;
}

struct StringMask {
  using Tile = features::Tile<4>;
  static constexpr int N = Tile::kPerThread;

  __device__ static void run(const Tile& tile, const StringMasks& column) {
    const Strings& strings = column.strings;
    Span offsets[N];
    uint64_t keys[N];
#pragma unroll
    for (int i = 0; i < N; ++i) offsets[i] = strings.offsets(tile, i);
#pragma unroll
    for (int i = 0; i < N; ++i) keys[i] = key_of(strings.between(offsets[i]));

    with_staged<1024>([&](uint32_t index) { return key_of(column.mask(index)); }, column.masks.size,
                      [&](auto key_at) { search(tile, column, keys, key_at); });
  }

  template <class KeyAt>
  __device__ static void search(const Tile& tile, const StringMasks& column,
                                const uint64_t (&keys)[N], KeyAt key_at) {
    uint32_t ends[N], suspects = 0;
    upper_bounds(key_at, column.masks.size, keys, ends);
#pragma unroll
    for (int i = 0; i < N; ++i) suspects |= (ends[i] > 0 && key_at(ends[i] - 1) == keys[i]) << i;

    // A warp goes round as often as its lane with the most suspects, which is seldom N times.
    uint32_t matches = 0;
    for (; suspects; suspects &= suspects - 1) {
      const int i = __ffs(suspects) - 1;
      const String string = column.strings.between(column.strings.offsets(tile, i));
      matches |= is_mask(string, column, key_at, pick(keys, i), pick(ends, i)) << i;
    }
    tile.write<float>([&](int i) { return matches >> i & 1 ? 0.0f : 1.0f; });
  }

  // The masks with the string's key end at `high`. Mostly there is just one.
  template <class KeyAt>
  __device__ static bool is_mask(const String& string, const StringMasks& column, KeyAt key_at,
                                 uint64_t key, uint32_t high) {
    uint32_t low = high > 1 && key_at(high - 2) == key ? 0 : high - 1;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      const int64_t order = key_at(middle) != key ? 1 : compare_rest(string, column.mask(middle));
      if (order == 0) return true;
      if (order < 0) high = middle;
      if (order > 0) low = middle + 1;
    }
    return false;
  }

  // `items[index]`, which would move the array from registers to memory.
  template <class T>
  __device__ static T pick(const T (&items)[N], int index) {
    T picked = items[0];
#pragma unroll
    for (int i = 1; i < N; ++i) picked = index == i ? items[i] : picked;
    return picked;
  }
};

}  // namespace

extern "C" cudaError_t serrate_string_mask(const ColumnsArgs<StringMasks>& args,
                                           cudaStream_t stream) {
  return launch_columns<StringMask>(args, stream);
}

}  // namespace serrate::features
