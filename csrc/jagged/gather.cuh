// The copy behind every change of layout: each output row is a row of the source, or padding.
//
// The output is contiguous, and is cut into tiles of equal size with no regard for rows or
// segments, so any distribution of lengths fills the GPU alike. A block owns one tile. First its
// threads ask a Locator, once per row, where the tile's rows come from. Then they copy the tile in
// units of up to 16 bytes, with all of a thread's loads issued before its first store.
//
// A Locator is a small type with
//   __device__ auto for_rows(int64_t first, int64_t last) const;
// which the whole block calls, and which returns a function from a row in that range to its byte
// offset in the source, or kPadding. A Locator is the one place that must distrust offsets.
//
// Every output byte is written exactly once. Memory limits the speed, except for rows of a few
// bytes, where locating them does.
#pragma once

#include "common/access.cuh"
#include "common/divisor.cuh"
#include "common/launch.cuh"

namespace serrate::jagged {

constexpr int64_t kPadding = -1;

struct Gather {
  const char* source;
  char* output;
  int64_t num_units;
  Divisor units_per_row;  // at most 2^31
  int64_t unit_stride;    // bytes from one unit of a source row to the next
  uint32_t padding[4];    // the padding element, repeated
  int32_t unit_bytes;     // divides the output's address, and that of every unit in the source
};

static_assert(sizeof(Gather) == 72);

constexpr int kGatherThreads = 256;

// On an H100, 32 bytes in flight per thread copy wide rows 1% faster than 64, and 2% than 128.
template <class Unit>
constexpr int kUnitsPerThread = sizeof(Unit) == kMaxAccessBytes ? 2 : 4;

template <class Unit>
constexpr int64_t kUnitsPerTile = kGatherThreads * kUnitsPerThread<Unit>;

template <class Unit, class Locator>
__global__ __launch_bounds__(kGatherThreads) void gather_kernel(
    const __grid_constant__ Gather gather, const __grid_constant__ Locator locator) {
  __shared__ int64_t row_offsets[kUnitsPerTile<Unit>];

  const int64_t first_unit = blockIdx.x * kUnitsPerTile<Unit>;
  const uint32_t num_units = min(gather.num_units - first_unit, kUnitsPerTile<Unit>);
  const Division<uint64_t> origin = gather.units_per_row.divide(first_unit);
  const auto row_and_column = [&](uint32_t unit) {
    return gather.units_per_row.divide_narrow(origin.remainder + unit);
  };

  const int64_t first_row = origin.quotient;
  const uint32_t last_row = row_and_column(num_units - 1).quotient;
  const auto locate = locator.for_rows(first_row, first_row + last_row);
  for (uint32_t row = threadIdx.x; row <= last_row; row += kGatherThreads) {
    row_offsets[row] = locate(first_row + row);
  }
  __syncthreads();

  Unit units[kUnitsPerThread<Unit>];
#pragma unroll
  for (int i = 0; i < kUnitsPerThread<Unit>; ++i) {
    const uint32_t unit = i * kGatherThreads + threadIdx.x;
    const auto [row, column] = row_and_column(unit);
    const int64_t offset = unit < num_units ? row_offsets[row] : kPadding;
    memcpy(&units[i], gather.padding, sizeof(Unit));
    if (offset != kPadding) {
      units[i] = load<Unit>(gather.source + offset + column * gather.unit_stride);
    }
  }
  Unit* output = reinterpret_cast<Unit*>(gather.output) + first_unit;
#pragma unroll
  for (int i = 0; i < kUnitsPerThread<Unit>; ++i) {
    const uint32_t unit = i * kGatherThreads + threadIdx.x;
    if (unit < num_units) store_streaming(output + unit, units[i]);
  }
}

template <class Locator>
cudaError_t launch_gather(const Gather& gather, const Locator& locator, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(gather.unit_bytes, [&](auto bytes) {
    using Unit = Word<bytes>;
    const int64_t num_tiles = ceil_div(gather.num_units, kUnitsPerTile<Unit>);
    return launch(gather_kernel<Unit, Locator>, num_tiles, kGatherThreads, stream, gather, locator);
  });
}

}  // namespace serrate::jagged
