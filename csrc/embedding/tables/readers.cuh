// A Row type reads the rows of one format. A kernel knows only this much of it:
//   Row::at(data, format, dim)  is made once for each id.
//   load<N>(column)             starts to read N columns, and returns their Bits<N>.
//   decode<N>(bits)             turns those into N values of the type Sum.
// Row{} is a row of zeros, and so is one at a null address.
#pragma once

#include <cuda_fp8.h>

#include "common/number.cuh"
#include "embedding/tables/format.cuh"

namespace serrate::embedding {

// Reads `bits` as N elements of T, and converts each.
template <class T, int N, class Convert>
__device__ auto convert_each(Word<sizeof(T) * N> bits, Convert convert) {
  const auto stored = bit_cast<Vector<T, N>>(bits);
  Vector<decltype(convert(T{})), N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = convert(stored.at[i]);
  return values;
}

template <class Scalar>
struct FloatRow {
  using Sum = Wide<Scalar>;
  template <int N>
  using Bits = Word<sizeof(Scalar) * N>;
  static constexpr int kMaxWidth = kMaxAccessBytes / sizeof(Scalar);

  const Scalar* data;

  __device__ static FloatRow at(const uint8_t* data, Format, uint32_t) {
    return {reinterpret_cast<const Scalar*>(data)};
  }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    return load_or_zeros<Bits<N>>(data, data + column);
  }

  template <int N>
  __device__ static Vector<Sum, N> decode(Bits<N> bits) {
    return convert_each<Scalar, N>(bits, [](Scalar value) { return widen(value); });
  }
};

struct Int8Row {
  using Sum = float;
  template <int N>
  using Bits = Word<N>;
  static constexpr int kMaxWidth = 8;  // The scale and bias keep rows from a wider alignment.

  const uint8_t* data;
  ScaleAndBias range;

  __device__ static Int8Row at(const uint8_t* data, Format format, uint32_t dim) {
    const bool has_range = data && format == Format::kInt8;
    return {data, has_range ? ScaleAndBias::read(data + dim) : ScaleAndBias{}};
  }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    return load_or_zeros<Bits<N>>(data, data + column);
  }

  template <int N>
  __device__ Vector<Sum, N> decode(Bits<N> bits) const {
    return convert_each<uint8_t, N>(bits, [&](uint8_t code) { return range.decode(code); });
  }
};

// Reads any format that is added in float32, at the price of a branch for each row. It serves
// float8, and a cache whose format is not its table's, so that no such pair needs its own kernel.
struct AnyRow {
  using Sum = float;
  template <int N>
  using Bits = Vector<uint32_t, N>;  // Narrower formats use the front.
  static constexpr int kMaxWidth = 4;

  Int8Row bytes;
  Format format;

  __device__ static AnyRow at(const uint8_t* data, Format format, uint32_t dim) {
    return {Int8Row::at(data, format, dim), format};
  }

  template <int N>
  __device__ Bits<N> load(uint32_t column) const {
    Bits<N> bits = {};
    const auto load_from = [&](auto size) {
      const auto word = serrate::load<Word<size * N>>(bytes.data + size_t{column} * size);
      memcpy(&bits, &word, sizeof(word));
    };
    const int shift = bytes.data ? size_shift(format) : -1;
    if (shift == 0) load_from(Constant<1>{});
    if (shift == 1) load_from(Constant<2>{});
    if (shift == 2) load_from(Constant<4>{});
    return bits;
  }

  template <int N>
  __device__ Vector<Sum, N> decode(const Bits<N>& bits) const {
    const auto front = [&](auto element) {
      Word<sizeof(element) * N> word;
      memcpy(&word, &bits, sizeof(word));
      return word;
    };
    const auto decode_as = [&](auto scalar) {
      using Scalar = decltype(scalar);
      return convert_each<Scalar, N>(front(scalar), [](Scalar value) { return float(value); });
    };
    if (format == Format::kInt8) return bytes.decode<N>(front(uint8_t{}));
    if (format == Format::kF8) return decode_as(__nv_fp8_e4m3{});
    return with_float(format, decode_as);
  }
};

// Calls `function` with a value of the Row type for a format that can be trained. `is_mixed` says
// that some rows come from a cache in another format.
template <class Function>
auto with_trainable_row(Format format, bool is_mixed, Function&& function) {
  if (is_mixed) return function(AnyRow{});
  if (format == Format::kInt8) return function(Int8Row{});
  return with_float(format, [&](auto scalar) { return function(FloatRow<decltype(scalar)>{}); });
}

// Does the same for any format.
template <class Function>
auto with_row(Format format, bool is_mixed, Function&& function) {
  if (format == Format::kF64) return function(FloatRow<double>{});
  return with_trainable_row(format, is_mixed || format == Format::kF8, function);
}

}  // namespace serrate::embedding
