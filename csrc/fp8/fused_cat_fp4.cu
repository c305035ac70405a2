// fused_cat_fp4 quantises each joined row to E2M1, with a power of two as the scale of each group
// of 32 columns. Four lanes hold a group.
//
// Ties go toward zero, so the hardware's conversion is of no use, and seven comparisons for each
// value would outlast the memory traffic of 256 bytes in and 68 out.

#include "fp8/rows.cuh"

namespace serrate::fp8 {

constexpr int kGroupWidth = 32;  // [rust]

namespace {

constexpr int kLanesPerGroup = kGroupWidth / kChunkWidth;

__device__ __nv_bfloat162 both(float value) { return __float2bfloat162_rn(value); }

__device__ __nv_bfloat162 multiply_add(__nv_bfloat162 values, float factor, float term) {
#if __CUDA_ARCH__ >= 800
  return __hfma2(values, both(factor), both(term));
#else
  return __floats2bfloat162_rn(__low2float(values) * factor + term,
                               __high2float(values) * factor + term);
#endif
}

// Returns the codes of two scaled values, in the low nibble of either half.
//
// The values 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the codes 0 to 7, which lie on the lowest of three
// lines. From 128 on a bfloat16 holds whole numbers, so adding that rounds to a code. The slopes
// are one step short, which moves a tie down, and moves no other bfloat16 across a tie.
__device__ uint32_t codes_of(__nv_bfloat162 values) {
  constexpr float kSlope = 1 - 1.0f / 256, kZero = 128;
  const __nv_bfloat162 size = __habs2(values);
  const __nv_bfloat162 low = multiply_add(size, 2 * kSlope, kZero);
  const __nv_bfloat162 middle = multiply_add(size, kSlope, kZero + 2);
  const __nv_bfloat162 high = multiply_add(size, kSlope / 2, kZero + 4);
  const __nv_bfloat162 rounded = __hmin2(__hmin2(low, middle), __hmin2(high, both(kZero + 7)));
  const uint32_t codes = bit_cast<uint32_t>(rounded) & 0x00070007;
  // Adding 7 carries into the sign's place unless the code is zero.
  return codes | (bit_cast<uint32_t>(values) >> 12 & (codes + 0x00070007) & 0x00080008);
}

__device__ uint32_t quantize(const Chunk& chunk, float scale) {
  const __nv_bfloat162 factor = both(approximate_reciprocal(scale));
  const auto codes = [&](int pair) { return codes_of(__hmul2(chunk.at[pair], factor)); };
  const uint32_t front = codes(0) | codes(1) << 8, back = codes(2) | codes(3) << 8;
  // The low halves have the even columns.
  return __byte_perm(front, back, 0x5410) | __byte_perm(front, back, 0x7632) << 4;
}

template <int AccessWidth>
__global__ __launch_bounds__(kThreads) void fused_cat_fp4_kernel(
    const __grid_constant__ FusedCatArgs args) {
  const RowPart part = load_row_part<AccessWidth>(args);
  const __nv_bfloat162 first = maxima_of(part.chunks[0]), second = maxima_of(part.chunks[1]);
  // Its halves are the maxima of the lane's two groups.
  __nv_bfloat162 maxima =
      __hmax2(__lows2bfloat162(first, second), __highs2bfloat162(first, second));
#pragma unroll
  for (int distance = kLanesPerGroup / 2; distance > 0; distance /= 2) {
    maxima = __hmax2(maxima, __shfl_xor_sync(kWholeWarp, maxima, distance));
  }
  const float scales[] = {scale_for<6>(__low2float(maxima), true),
                          scale_for<6>(__high2float(maxima), true)};
  // The row's first lanes have groups 0 and 2, and the others have 1 and 3.
  const uint32_t exponents = __float_as_uint(scales[0]) >> 23 | __float_as_uint(scales[1]) >> 7;
  const uint32_t others = __shfl_xor_sync(kWholeWarp, exponents, kLanesPerGroup);
  if (part.row >= args.num_rows) return;
  uint8_t* output = args.output + part.row * (kRowWidth / 2);
#pragma unroll
  for (int i = 0; i < kChunksPerLane; ++i) {
    store_streaming(output + first_column(i, part.lane) / 2, quantize(part.chunks[i], scales[i]));
  }
  if (part.lane == 0) store_streaming(args.scales + part.row, exponents | others << 8);
}

}  // namespace

extern "C" cudaError_t serrate_fused_cat_fp4(const FusedCatArgs& args, cudaStream_t stream) {
  return with_width<kChunkWidth>(args.access_width, [&](auto width) {
    return launch(fused_cat_fp4_kernel<width>, grid_of_rows(args), stream, args);
  });
}

}  // namespace serrate::fp8
