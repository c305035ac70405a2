// fused_cat_fp8: joins `pe [M, P]` and `nope [M, 128 - P]`, both bfloat16, and quantises each row
// to E4M3 with one float32 scale.
//
// Eight lanes own a row, and each of them two chunks of eight columns: lane 3 has columns 24..31
// and 88..95. With P = 64 that is one 16-byte load from either input, so a thread has 32 bytes in
// flight, and the row's maximum takes three shuffles.
//
// The arithmetic is TensorRT-LLM's, operation for operation, so the bytes are too. Memory limits
// the speed: a row is 256 bytes in and 132 out.

#include <cuda_bf16.h>
#include <cuda_fp8.h>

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
    const auto [group, row_in_group] = rows_per_group.divide(row);
    return data + group * group_stride + row_in_group * row_stride;
  }
};

struct FusedCatArgs {  // [rust]
  GroupedRows pe;
  GroupedRows nope;
  uint8_t* output;  // `[num_rows, 128]`, aligned to 8 bytes.
  float* scales;    // One for each row.
  int64_t num_rows;
  int32_t pe_width;
  int32_t access_width;  // The elements of one load. It divides pe_width, strides and addresses.
  bool power_of_two_scale;
};

namespace {

constexpr int kChunkWidth = 8;
constexpr int kLanesPerRow = 8;
constexpr int kChunksPerLane = kRowWidth / kChunkWidth / kLanesPerRow;
constexpr int kThreads = 256;
constexpr int kRowsPerBlock = kThreads / kLanesPerRow;

using Chunk = Vector<__nv_bfloat162, kChunkWidth / 2>;

__device__ int first_column(int chunk, int lane) {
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

// The largest magnitude in the row, ignoring NaN.
__device__ float row_maximum(const Chunk (&chunks)[kChunksPerLane]) {
  __nv_bfloat162 pair = __float2bfloat162_rn(0.0f);
#pragma unroll
  for (const Chunk& chunk : chunks) {
#pragma unroll
    for (const __nv_bfloat162& values : chunk.at) pair = __hmax2(pair, __habs2(values));
  }
  float maximum = fmaxf(__low2float(pair), __high2float(pair));
#pragma unroll
  for (int distance = kLanesPerRow / 2; distance > 0; distance /= 2) {
    maximum = fmaxf(maximum, __shfl_xor_sync(kWholeWarp, maximum, distance));
  }
  return maximum;
}

__device__ float scale_for(float maximum, bool power_of_two) {
  const float scale = fmaxf(maximum, 1e-12f) * (1.0f / 448.0f);
  if (!power_of_two) return scale;
  return __uint_as_float((__float_as_uint(scale) + 0x007fffff) & 0x7f800000);
}

// Ties are common, and an exact reciprocal would round some differently from TensorRT-LLM.
__device__ float approximate_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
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
  const int lane = threadIdx.x % kLanesPerRow;
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kLanesPerRow;

  // Lanes past the end reread the last row, so that whole warps reach the shuffles.
  const int64_t source_row = min(row, args.num_rows - 1);
  const __nv_bfloat16* pe = args.pe[source_row];
  const __nv_bfloat16* nope = args.nope[source_row];
  Chunk chunks[kChunksPerLane];
#pragma unroll
  for (int i = 0; i < kChunksPerLane; ++i) {
    chunks[i] = load_chunk<AccessWidth>(pe, nope, args.pe_width, first_column(i, lane));
  }

  const float scale = scale_for(row_maximum(chunks), args.power_of_two_scale);
  if (row >= args.num_rows) return;
  const float factor = approximate_reciprocal(scale);
  uint8_t* output = args.output + row * kRowWidth;
#pragma unroll
  for (int i = 0; i < kChunksPerLane; ++i) {
    store_streaming(output + first_column(i, lane), quantize(chunks[i], factor));
  }
  if (lane == 0) store_streaming(args.scales + row, scale);
}

}  // namespace

extern "C" cudaError_t serrate_fused_cat_fp8(const FusedCatArgs& args, cudaStream_t stream) {
  return with_width<kChunkWidth>(args.access_width, [&](auto width) {
    const int64_t num_blocks = ceil_div(args.num_rows, kRowsPerBlock);
    return launch(fused_cat_kernel<width>, {num_blocks, kThreads}, stream, args);
  });
}

}  // namespace serrate::fp8
