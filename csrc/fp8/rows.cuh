// Joins `pe [M, P]` and `nope [M, 128 - P]`, both bfloat16, into rows in registers.
//
// Eight lanes own a row, and each of them two chunks of eight columns: lane 3 has columns 24..31
// and 88..95. With P = 64 that is one 16-byte load from either input, so a thread has 32 bytes in
// flight.
#pragma once

#include <cuda_bf16.h>

#include "common/access.cuh"
#include "common/divisor.cuh"
#include "common/launch.cuh"

namespace serrate::fp8 {

constexpr int kRowWidth = 128;  // [rust]

// Evenly spaced groups of rows, as in a slice of the heads of `[tokens, heads, width]`.
struct GroupedRows {  // [rust]
  const __nv_bfloat16* data;
  Divisor rows_per_group;
  int64_t group_stride;
  int64_t row_stride;

  __device__ const __nv_bfloat16* operator[](int64_t row) const {
    // Most inputs are one group, and the division would cost FP4 a tenth of its speed.
    if (row < rows_per_group.value) return data + row * row_stride;
    const auto [group, row_in_group] = rows_per_group.divide(row);
    return data + group * group_stride + row_in_group * row_stride;
  }
};

struct FusedCatArgs {  // [rust]
  GroupedRows pe;
  GroupedRows nope;
  uint8_t* output;   // The codes of each row, aligned to 8 bytes.
  uint32_t* scales;  // Four bytes for each row.
  int64_t num_rows;
  int32_t pe_width;
  int32_t access_width;  // The elements of one load. It divides pe_width, strides and addresses.
  bool power_of_two_scale;
};

constexpr int kChunkWidth = 8;
constexpr int kLanesPerRow = 8;
constexpr int kChunksPerLane = kRowWidth / kChunkWidth / kLanesPerRow;
constexpr int kThreads = 256;
constexpr int kRowsPerBlock = kThreads / kLanesPerRow;

using Chunk = Vector<__nv_bfloat162, kChunkWidth / 2>;

__device__ inline int first_column(int chunk, int lane) {
  return (chunk * kLanesPerRow + lane) * kChunkWidth;
}

template <int AccessWidth>
__device__ Chunk load_chunk(const __nv_bfloat16* pe, const __nv_bfloat16* nope, int pe_width,
                            int first_column) {
  using Access = Word<AccessWidth * sizeof(__nv_bfloat16)>;
  Vector<Access, kChunkWidth / AccessWidth> accesses;
#pragma unroll
  for (int i = 0; i < kChunkWidth / AccessWidth; ++i) {
    const int column = first_column + i * AccessWidth;
    accesses.at[i] = load<Access>(column < pe_width ? pe + column : nope + (column - pe_width));
  }
  return bit_cast<Chunk>(accesses);
}

// What one lane holds of its row.
struct RowPart {
  int64_t row;
  int lane;
  Chunk chunks[kChunksPerLane];
};

// Lanes past the end reread the last row, so that whole warps reach the shuffles.
template <int AccessWidth>
__device__ RowPart load_row_part(const FusedCatArgs& args) {
  RowPart part = {int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kLanesPerRow,
                  int(threadIdx.x % kLanesPerRow)};
  const int64_t row = min(part.row, args.num_rows - 1);
  const __nv_bfloat16 *pe = args.pe[row], *nope = args.nope[row];
#pragma unroll
  for (int i = 0; i < kChunksPerLane; ++i) {
    part.chunks[i] = load_chunk<AccessWidth>(pe, nope, args.pe_width, first_column(i, part.lane));
  }
  return part;
}

// The largest magnitudes of the even and of the odd columns, ignoring NaN.
__device__ inline __nv_bfloat162 maxima_of(const Chunk& chunk) {
  __nv_bfloat162 pair = __float2bfloat162_rn(0.0f);
#pragma unroll
  for (const __nv_bfloat162& values : chunk.at) pair = __hmax2(pair, __habs2(values));
  return pair;
}

// The scale that brings `maximum` to the largest code's value.
template <int LargestValue>
__device__ float scale_for(float maximum, bool power_of_two) {
  const float scale = fmaxf(maximum, 1e-12f) * (1.0f / LargestValue);
  if (!power_of_two) return scale;
  return __uint_as_float((__float_as_uint(scale) + 0x007fffff) & 0x7f800000);
}

// Ties are common, and an exact reciprocal would round some differently from TensorRT-LLM.
__device__ inline float approximate_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

inline Grid grid_of_rows(const FusedCatArgs& args) {
  return {ceil_div(args.num_rows, kRowsPerBlock), kThreads};
}

}  // namespace serrate::fp8
