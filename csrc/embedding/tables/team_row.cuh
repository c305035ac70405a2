// Holds a row in its team's registers, as an optimizer sees it, and loads and stores every format.
#pragma once

#include "common/number.cuh"
#include "embedding/tables/rounding.cuh"
#include "embedding/tables/table.cuh"
#include "embedding/tables/team.cuh"

namespace serrate::embedding {

// One column. States that the optimizer lacks are zero.
struct Element {
  float gradient;
  float weight;
  float momentum1;
  float momentum2;
};

// Within two units in the last place, for a quarter of the instructions that exact rounding takes.
__device__ inline float divide(float dividend, float divisor) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
  return quotient;
}

__device__ inline float square_root(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

template <int N>
struct TeamRow {
  Slice<N> slice;
  Element elements[kColumnsPerMember];
  float momentum;  // This is whichever state has one value for the whole row.

  template <class Change>
  __device__ void each(Change change) {
#pragma unroll
    for (Element& element : elements) change(element);
  }

  // The sum of the squares of `term(element)` over the whole row.
  template <class Term>
  __device__ float sum_of_squares(Term term) const {
    const auto add = [&](float sum, const Element& e) { return fmaf(term(e), term(e), sum); };
    return slice.team.reduce(fold(0, add), [](float left, float right) { return left + right; });
  }

  template <class Term>
  __device__ float mean_square(Term term) const {
    return divide(sum_of_squares(term), slice.dim);
  }

  template <class Term>
  __device__ float norm(Term term) const {
    return square_root(sum_of_squares(term));
  }

  template <Extent Size, float Element::* Field>
  __device__ void load_state(const uint8_t* address) {
    const auto* values = reinterpret_cast<const float*>(address);
    if (Size == Extent::kPerRow) momentum = slice.dim > 0 ? *values : 0;
    if (Size == Extent::kPerColumn) load<Field>(values, [](float value) { return value; });
  }

  template <Extent Size, float Element::* Field>
  __device__ void store_state(uint8_t* address) const {
    auto* values = reinterpret_cast<float*>(address);
    if (Size == Extent::kPerRow && is_leader()) *values = momentum;
    if (Size == Extent::kPerColumn) slice.write(values, [&](int i) { return elements[i].*Field; });
  }

  __device__ void load_weights(Format format, const uint8_t* address) {
    if (format == Format::kInt8) {
      const auto range = slice.dim > 0 ? ScaleAndBias::read(address + slice.dim) : ScaleAndBias{};
      return load<&Element::weight>(address, [&](uint8_t code) { return range.decode(code); });
    }
    with_float(format, [&](auto scalar) {
      using Scalar = decltype(scalar);
      load<&Element::weight>(reinterpret_cast<const Scalar*>(address), widen<Scalar>);
    });
  }

  // Rounds to the nearest, unless there is noise.
  __device__ void store_weights(Format format, uint8_t* address, const Noise* noise) const {
    if (format == Format::kInt8) return store_codes(address, noise);
    with_float(format, [&](auto scalar) {
      using Scalar = decltype(scalar);
      auto* row = reinterpret_cast<Scalar*>(address);
      if (sizeof(Scalar) == sizeof(float) || !noise) {
        return slice.write(row, [&](int i) -> Scalar { return elements[i].weight; });
      }
      const auto bits = noise->of(slice);
      slice.write(row,
                  [&](int i) { return round_randomly<Scalar>(elements[i].weight, bits.at[i]); });
    });
  }

 private:
  __device__ bool is_leader() const { return slice.team.member() == 0 && slice.dim > 0; }

  // Folds this member's columns.
  template <class Add>
  __device__ float fold(float result, Add add) const {
#pragma unroll
    for (int i = 0; i < kColumnsPerMember; ++i) {
      if (slice.has(i / N)) result = add(result, elements[i]);
    }
    return result;
  }

  template <class Pick>
  __device__ float extreme_weight(float start, Pick pick) const {
    const auto add = [&](float so_far, const Element& e) { return pick(so_far, e.weight); };
    return slice.team.reduce(fold(start, add), pick);
  }

  // A row is read once, and should not push the gradients out of the cache.
  template <float Element::* Field, class Stored, class Decode>
  __device__ void load(const Stored* row, Decode decode) {
    typename Slice<N>::template Packed<Stored> packed;
    slice.read(row, packed, [](auto* at) { return __ldcs(at); });
    const Eight<Stored> stored = packed.unpack();
#pragma unroll
    for (int i = 0; i < kColumnsPerMember; ++i) elements[i].*Field = decode(stored.at[i]);
  }

  __device__ void store_codes(uint8_t* address, const Noise* noise) const {
    const float low = extreme_weight(INFINITY, [](float a, float b) { return fminf(a, b); });
    const float high = extreme_weight(-INFINITY, [](float a, float b) { return fmaxf(a, b); });
    const float scale = (high - low) / 255, inverse = 255 / (__fmul_rn(scale, 255) + 1e-8f);
    if (is_leader()) ScaleAndBias{scale, low}.write(address + slice.dim);
    const auto bits = noise ? noise->of(slice) : Eight<uint16_t>{};
    slice.write(address, [&](int i) -> uint8_t {
      const float shift = noise ? dither(bits.at[i]) : 0;
      return __float2uint_rn(fminf(fmaf(elements[i].weight - low, inverse, shift), 255));
    });
  }
};

}  // namespace serrate::embedding
