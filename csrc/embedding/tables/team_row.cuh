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

// A member's weights as they come from memory. Narrower formats use the front.
struct StoredWeights {
  uint32_t words[kColumnsPerMember] = {};
  ScaleAndBias range = {};
};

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
  __device__ void load_state(const float* values) {
    if (Size == Extent::kPerRow) momentum = slice.dim > 0 ? *values : 0;
    if (Size != Extent::kPerColumn) return;
    const Eight<float> stored = fetch_packed(values).unpack();
#pragma unroll
    for (int i = 0; i < kColumnsPerMember; ++i) elements[i].*Field = stored.at[i];
  }

  template <Extent Size, float Element::* Field>
  __device__ void store_state(float* values) const {
    if (Size == Extent::kPerRow && is_leader()) *values = momentum;
    if (Size == Extent::kPerColumn) slice.write(values, [&](int i) { return elements[i].*Field; });
  }

  // Starts to read the weights. Nothing waits for them until they are decoded.
  __device__ StoredWeights fetch_weights(Format format, const uint8_t* address) const {
    StoredWeights stored;
    const auto fetch = [&](auto element) {
      const auto packed = fetch_packed(reinterpret_cast<const decltype(element)*>(address));
      memcpy(stored.words, &packed, sizeof(packed));
    };
    if (format == Format::kF32) {
      fetch(uint32_t{});
    } else if (format != Format::kInt8) {
      fetch(uint16_t{});
    } else {
      fetch(uint8_t{});
      if (slice.dim > 0) stored.range = ScaleAndBias::read(address + slice.dim);
    }
    return stored;
  }

  __device__ void decode_weights(Format format, const StoredWeights& stored) {
    const auto decode_all = [&](auto element, auto decode) {
      Eight<decltype(element)> values;
      memcpy(&values, stored.words, sizeof(values));
#pragma unroll
      for (int i = 0; i < kColumnsPerMember; ++i) elements[i].weight = decode(values.at[i]);
    };
    if (format == Format::kInt8) {
      return decode_all(uint8_t{}, [&](uint8_t code) { return stored.range.decode(code); });
    }
    with_float(format, [&](auto scalar) { decode_all(scalar, widen<decltype(scalar)>); });
  }

  __device__ void load_weights(Format format, const uint8_t* address) {
    decode_weights(format, fetch_weights(format, address));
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

  // A row is read once, so it skips the L1 cache. It must stay in the L2 cache until it is written,
  // or the sectors that it shares with its neighbours would be fetched twice.
  template <class Stored>
  __device__ auto fetch_packed(const Stored* row) const {
    typename Slice<N>::template Packed<Stored> packed;
    slice.read(row, packed, [](auto* at) { return __ldcg(at); });
    return packed;
  }

  __device__ void store_codes(uint8_t* address, const Noise* noise) const {
    const float low = extreme_weight(INFINITY, [](float a, float b) { return fminf(a, b); });
    const float high = extreme_weight(-INFINITY, [](float a, float b) { return fmaxf(a, b); });
    const float scale = (high - low) / 255, inverse = 255 / (__fmul_rn(scale, 255) + 1e-8f);
    if (is_leader()) ScaleAndBias{scale, low}.write(address + slice.dim);
    const auto bits = noise ? noise->of(slice) : Eight<uint32_t>{};
    slice.write(address, [&](int i) -> uint8_t {
      const float shift = noise ? dither(bits.at[i]) : 0;
      return __float2uint_rn(fminf(fmaf(elements[i].weight - low, inverse, shift), 255));
    });
  }
};

}  // namespace serrate::embedding
