// *Served* tables are only read, and each has a format of its own. They have FBGEMM's layout.
//
// A row of integers begins with its *range*, a float16 scale and bias. Its codes follow, with the
// first in the lowest bits of a byte. Rows are padded to the alignment.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "embedding/tables/features.cuh"
#include "embedding/tables/minifloat.cuh"
#include "embedding/tables/readers.cuh"

namespace serrate::embedding {

// The type of a quantised table's values. Each has its number in FBGEMM's `SparseType`.
enum class ServedFormat : uint8_t {  // [rust]
  kF32,                              // Floats of 32 bits.
  kF16,                              // Floats of 16 bits.
  kInt8,                             // Integers of 8 bits, with a scale and a bias for each row.
  kInt4,                             // The same, of 4 bits.
  kInt2,                             // The same, of 2 bits.
  kNone,                             // No table has this type.
  kFp8,                              // Floats of 8 bits, which have no scale.
};

constexpr int kServedRangeBytes = 4;  // [rust]

__device__ inline uint32_t bits_of(ServedFormat format) {
  return format == ServedFormat::kFp8 ? 8 : 32 >> uint32_t(format);
}

__device__ inline bool has_codes(ServedFormat format) {
  return ServedFormat::kInt8 <= format && format <= ServedFormat::kInt2;
}

struct ServedTable {
  const uint8_t* data;
  uint64_t num_rows;
  uint64_t stride;
  ServedFormat format;
  bool is_cached;
};

// What served tables have besides the buffers, placements and offsets, which then count bytes.
struct ServedLayout {      // [rust: Default]
  const uint8_t* formats;  // Each feature has one.
  Indices num_rows;        // Without these, each table reaches to the end of its buffer.
  Divisor row_alignment;
  Minifloat fp8;

  __device__ static uint64_t row_bytes(ServedFormat format, uint32_t dim) {
    return ceil_div(int64_t{dim} * bits_of(format), 8) + has_codes(format) * kServedRangeBytes;
  }

  // A table of an unknown format has no rows.
  __device__ ServedTable of(const FeatureTables& tables, int64_t feature, uint32_t dim) const {
    const auto stated = ServedFormat(__ldg(formats + feature));
    const bool is_known = stated <= ServedFormat::kFp8 && stated != ServedFormat::kNone;
    const ServedFormat format = is_known ? stated : ServedFormat::kF32;
    const int64_t placement = tables.placements[feature];
    const bool is_cached = placement == int64_t(Location::kCached);
    const bool is_on_host = is_cached || placement == int64_t(Location::kManaged);
    const Buffer& buffer = is_on_host ? tables.buffers.host : tables.buffers.device;
    const uint64_t start = min(uint64_t(tables.weights_offsets[feature]), buffer.num_bytes);

    const uint64_t padded = row_bytes(format, max(dim, 1u)) + row_alignment.value - 1;
    const uint64_t stride = padded - row_alignment.divide(padded).remainder;
    const uint64_t room = is_known ? buffer.num_bytes - start : 0;
    uint64_t count = num_rows.size > 0 ? num_rows[feature] : UINT64_MAX;
    if (__umul64hi(count, stride) > 0 || count * stride > room) count = room / stride;
    return {buffer.data + start, count, stride, format, is_cached};
  }

  __device__ int touch(uint32_t feature, uint32_t num_features) const {
    return load_or_zeros<uint8_t>(feature < num_features, formats + feature) ^
           num_rows.touch(feature);
  }
};

// These are Row types as in `readers.cuh`, but `moved_to` makes another row of the same format.

// Eight floats take two loads.
template <class Scalar>
struct ServedFloatRow {
  using Sum = float;
  template <int N>
  static constexpr int kPerLoad = std::min(N, FloatRow<Scalar>::kMaxWidth);
  template <int N>
  using Bits = Vector<Word<sizeof(Scalar) * kPerLoad<N>>, N / kPerLoad<N>>;

  const uint8_t* data;

  __device__ ServedFloatRow moved_to(const uint8_t* data) const { return {data}; }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    const FloatRow<Scalar> row = {reinterpret_cast<const Scalar*>(data)};
    Bits<N> bits;
#pragma unroll
    for (int i = 0; i < N; i += kPerLoad<N>) {
      bits.at[i / kPerLoad<N>] = row.template load<kPerLoad<N>>(column + i);
    }
    return bits;
  }

  template <int N>
  __device__ static Vector<Sum, N> decode(const Bits<N>& bits) {
    const auto stored = bit_cast<Vector<Scalar, N>>(bits);
    Vector<Sum, N> decoded;
#pragma unroll
    for (int i = 0; i < N; ++i) decoded.at[i] = widen(stored.at[i]);
    return decoded;
  }
};

// Reads vectors of 4 or 8 codes, which the range leaves aligned to only four bytes. Each vector
// comes with the range, so that memory is asked for all of a row at once.
template <int CodeBits>
struct CodeRow {
  using Sum = float;
  template <int N>
  struct Bits {
    uint32_t range;
    uint32_t words[ceil_div(N * CodeBits, 32)];
  };

  const uint8_t* data;

  __device__ CodeRow moved_to(const uint8_t* data) const { return {data}; }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    using Part = Word<std::min(N * CodeBits / 8, 4)>;
    const auto* next =
        reinterpret_cast<const Part*>(data + kServedRangeBytes + column / (8 / CodeBits));
    Bits<N> bits = {load_or_zeros<uint32_t>(data, data)};
#pragma unroll
    for (uint32_t& word : bits.words) word = load_or_zeros<Part>(data, next++);
    return bits;
  }

  // A code needs no conversion, because its bits are the subnormal float `code * 2^-149`. The other
  // powers of two are exact, and the last one merges with the addition that follows.
  template <int N>
  __device__ static Vector<Sum, N> decode(const Bits<N>& bits) {
    constexpr uint32_t kFirstInEachByte = ((1 << CodeBits) - 1) * 0x01010101u;
    const auto [scale, bias] = __half22float2(bit_cast<__half2>(bits.range));
    Vector<Sum, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int position = i * CodeBits;
      const uint32_t bytes = bits.words[position / 32] >> position % 8 & kFirstInEachByte;
      const float code = __uint_as_float(__byte_perm(bytes, 0, 0x4440 | position / 8 % 4));
      values.at[i] = fmaf(code, scale * 0x1p111f, bias * 0x1p-38f) * 0x1p38f;
    }
    return values;
  }
};

struct MinifloatRow {
  using Sum = float;
  template <int N>
  using Bits = Vector<uint32_t, N / 4>;

  const uint8_t* data;
  Minifloat format;

  __device__ MinifloatRow moved_to(const uint8_t* data) const { return {data, format}; }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    return load_or_zeros<Bits<N>>(data, data + column);
  }

  template <int N>
  __device__ Vector<Sum, N> decode(Bits<N> bits) const {
    return convert_each<uint8_t, N>(bit_cast<Word<N>>(bits),
                                    [&](uint8_t code) { return format.decode(code); });
  }
};

// Reads any served format, at the price of a branch for each row. With fewer than four columns at a
// time, the row may have any alignment.
struct AnyServedRow {
  using Sum = float;
  static constexpr int kMaxWidth = 4;
  template <int N>
  struct Bits {
    uint32_t at[N < kMaxWidth ? N + 1 : N];  // Single columns are followed by the range.
  };

  const uint8_t* data;
  ServedFormat format;
  Minifloat fp8;

  __device__ AnyServedRow moved_to(const uint8_t* data) const { return {data, format, fp8}; }

  // Calls `function` with the same row in the Row type of its format.
  template <class Function>
  __device__ auto visit(Function&& function) const {
    switch (format) {
      case ServedFormat::kInt8:
        return function(CodeRow<8>{data});
      case ServedFormat::kInt4:
        return function(CodeRow<4>{data});
      case ServedFormat::kInt2:
        return function(CodeRow<2>{data});
      case ServedFormat::kFp8:
        return function(MinifloatRow{data, fp8});
      case ServedFormat::kF16:
        return function(ServedFloatRow<__half>{data});
      default:
        return function(ServedFloatRow<float>{data});
    }
  }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    Bits<N> bits = {};
    if constexpr (N == kMaxWidth) {
      visit([&](auto row) {
        const auto own = row.template load<N>(column);
        memcpy(&bits, &own, sizeof(own));
      });
    } else if (data) {
#pragma unroll
      for (int i = 0; i < N; ++i) bits.at[i] = load_one(column + i);
      if (has_codes(format)) bits.at[N] = load_unaligned<uint32_t>(data);
    }
    return bits;
  }

  template <int N>
  __device__ Vector<Sum, N> decode(const Bits<N>& bits) const {
    if constexpr (N == kMaxWidth) {
      return visit([&](auto row) {
        typename decltype(row)::template Bits<N> own;
        memcpy(&own, &bits, sizeof(own));
        return row.template decode<N>(own);
      });
    } else {
      const auto range = bit_cast<__half2>(bits.at[N]);
      Vector<Sum, N> decoded;
#pragma unroll
      for (int i = 0; i < N; ++i) decoded.at[i] = decode_one(bits.at[i], range);
      return decoded;
    }
  }

 private:
  __device__ uint32_t load_one(uint32_t column) const {
    const uint32_t size = bits_of(format);
    const uint8_t* first =
        data + has_codes(format) * kServedRangeBytes + uint64_t{column} * size / 8;
    uint32_t bits = __ldg(first);
    if (size > 8) bits |= __ldg(first + 1) << 8;
    if (size > 16) bits |= load_unaligned<uint16_t>(first + 2) << 16;
    return size < 8 ? bits >> column * size % 8 & ((1 << size) - 1) : bits;
  }

  __device__ float decode_one(uint32_t bits, __half2 range) const {
    if (has_codes(format)) return fmaf(bits, __low2float(range), __high2float(range));
    if (format == ServedFormat::kFp8) return fp8.decode(bits);
    return format == ServedFormat::kF16 ? float(__ushort_as_half(bits)) : __uint_as_float(bits);
  }
};

}  // namespace serrate::embedding
