// fused_cat_fp8 quantises each joined row to E4M3, with one float32 scale.
//
// The arithmetic is TensorRT-LLM's, operation for operation, so the bytes are too. Memory limits
// the speed: a row is 256 bytes in and 132 out.

#include <cuda_fp8.h>

#include "fp8/rows.cuh"

namespace serrate::fp8 {
namespace {

__device__ float row_maximum(const RowPart& part) {
  const __nv_bfloat162 pair = __hmax2(maxima_of(part.chunks[0]), maxima_of(part.chunks[1]));
  float maximum = fmaxf(__low2float(pair), __high2float(pair));
#pragma unroll
  for (int distance = kLanesPerRow / 2; distance > 0; distance /= 2) {
    maximum = fmaxf(maximum, __shfl_xor_sync(kWholeWarp, maximum, distance));
  }
  return maximum;
}

__device__ auto quantize(const Chunk& chunk, float factor) {
  Vector<__nv_fp8x2_storage_t, kChunkWidth / 2> codes;
#pragma unroll
  for (int i = 0; i < kChunkWidth / 2; ++i) {
    const float2 values = __bfloat1622float2(chunk.at[i]);
    const float2 scaled = {values.x * factor, values.y * factor};
    codes.at[i] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
  }
  return codes;
}

template <int AccessWidth>
__global__ __launch_bounds__(kThreads) void fused_cat_kernel(
    const __grid_constant__ FusedCatArgs args) {
  const RowPart part = load_row_part<AccessWidth>(args);
  const float scale = scale_for<448>(row_maximum(part), args.power_of_two_scale);
  if (part.row >= args.num_rows) return;
  const float factor = approximate_reciprocal(scale);
  uint8_t* output = args.output + part.row * kRowWidth;
#pragma unroll
  for (int i = 0; i < kChunksPerLane; ++i) {
    store_streaming(output + first_column(i, part.lane), quantize(part.chunks[i], factor));
  }
  if (part.lane == 0) store_streaming(args.scales + part.row, scale);
}

}  // namespace

extern "C" cudaError_t serrate_fused_cat_fp8(const FusedCatArgs& args, cudaStream_t stream) {
  return with_width<kChunkWidth>(args.access_width, [&](auto width) {
    return launch(fused_cat_kernel<width>, grid_of_rows(args), stream, args);
  });
}

}  // namespace serrate::fp8
