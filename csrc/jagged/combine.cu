// A gather with adds or multiplies fused in, each of them rounded:
//
//   output = (gather(source) op operand) op gather(second_source)
//
// The operand has the output's shape. It or the second source may be missing. Padding takes part
// like any other value. Memory limits the speed, as for a copy.

#include "common/number.cuh"
#include "jagged/gather.cuh"

namespace serrate::jagged {

// Any strides that come down to three dims, broadcast ones included.
struct Operand {
  const char* data;
  InOrder rows;
  Divisor units_per_row;
  int64_t unit_stride;  // in bytes
  bool is_packed;       // contiguous, and aligned to a packet

  template <class Unit>
  __device__ Unit load(int64_t unit) const {
    const auto [row, column] = units_per_row.divide(unit);
    return serrate::load<Unit>(data + rows.offset_of(row) + column * unit_stride);
  }
};

struct CombineArgs {
  Gather gather;
  Operand operand;
  const char* second_source;  // with the strides of the first
  bool multiply;
  Number precision;  // what the inputs are converted to, and each result is rounded to
  Number source_dtype;
  Number operand_dtype;
  Number output_dtype;
};

static_assert(sizeof(CombineArgs) == 648);

namespace {

template <class T>
__device__ T apply(bool multiply, T left, T right) {
  return static_cast<T>(multiply ? widen(left) * widen(right) : widen(left) + widen(right));
}

__device__ __half2 apply(bool multiply, __half2 left, __half2 right) {
  return multiply ? __hmul2_rn(left, right) : __hadd2_rn(left, right);
}

__device__ __nv_bfloat162 apply(bool multiply, __nv_bfloat162 left, __nv_bfloat162 right) {
  return multiply ? __hmul2_rn(left, right) : __hadd2_rn(left, right);
}

// 16-bit floats go in pairs. Taken singly, each load would be unpacked, and so waited for, before
// the next one is issued.
template <class T>
using Lanes =
    std::conditional_t<sizeof(T) != 2, T,
                       std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>>;

template <class Unit>
__device__ void apply(const CombineArgs& args, Packets<Unit>& left, const Packets<Unit>& right) {
  with_number(args.precision, [&](auto element) {
    using T = Lanes<decltype(element)>;
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    constexpr int kWidth = kMaxAccessBytes / sizeof(T);
    using Elements = Vector<Bits, kWidth>;
#pragma unroll
    for (int i = 0; i < Packets<Unit>::kCount; ++i) {
      auto lefts = bit_cast<Elements>(left.at[i]);
      const auto rights = bit_cast<Elements>(right.at[i]);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        const T result = apply(args.multiply, bit_cast<T>(lefts.at[k]), bit_cast<T>(rights.at[k]));
        lefts.at[k] = bit_cast<Bits>(result);
      }
      left.at[i] = bit_cast<typename Packets<Unit>::Packet>(lefts);
    }
  });
}

template <class Unit>
__device__ Packets<Unit> load_operand(const Tile& tile, const Operand& operand) {
  if (operand.is_packed && tile.num_units % Packets<Unit>::kUnitsEach == 0) {
    return Packets<Unit>::loaded(tile, operand.data);
  }
  return Packets<Unit>::of_units(
      tile, [&](uint32_t unit) { return operand.load<Unit>(tile.first_unit + unit); });
}

// For tensors of one dtype. That is a run-time switch, taken once per thread.
template <class Unit, bool kHasOperand, bool kHasSecond>
__global__ __launch_bounds__(kTileThreads) void combine_kernel(
    const Tiling tiling, const __grid_constant__ CombineArgs args) {
  const Gather& gather = args.gather;
  const Tile tile(tiling);
  const Origins origins = {tile, gather.unit_stride};
  Packets<Unit> operand, second;
  // The operand needs no locating, so its loads are in flight while the block locates.
  if (kHasOperand) operand = load_operand<Unit>(tile, args.operand);
  gather.locator.locate(origins);

  auto result = Packets<Unit>::gathered(origins, gather, gather.source);
  if (kHasSecond) second = Packets<Unit>::gathered(origins, gather, args.second_source);
  if (kHasOperand) apply<Unit>(args, result, operand);
  if (kHasSecond) apply<Unit>(args, result, second);
  result.store(tile, gather.output);
}

constexpr int kMixedPerThread = 8;

// For a source and an operand of any dtypes. A unit is one element, whatever its size.
template <class T>
__global__ __launch_bounds__(kTileThreads) void mixed_kernel(
    const Tiling tiling, const __grid_constant__ CombineArgs args) {
  const Gather& gather = args.gather;
  const Tile tile(tiling);
  const Origins origins = {tile, gather.unit_stride};
  gather.locator.locate(origins);

  const auto load_all = [&](Number dtype, T(&values)[kMixedPerThread], auto load_unit) {
    with_number(dtype, [&](auto stored) {
      decltype(stored) loaded[kMixedPerThread];
#pragma unroll
      for (int i = 0; i < kMixedPerThread; ++i) {
        loaded[i] = load_unit(stored, min(i * kTileThreads + threadIdx.x, tile.num_units - 1));
      }
#pragma unroll
      for (int i = 0; i < kMixedPerThread; ++i) values[i] = convert<T>(loaded[i]);
    });
  };
  T lefts[kMixedPerThread], rights[kMixedPerThread];
  load_all(args.source_dtype, lefts, [&](auto stored, uint32_t unit) {
    return origins.load(gather.source, unit, gather.padding_as<decltype(stored)>());
  });
  if (args.operand.is_packed) {
    load_all(args.operand_dtype, rights, [&](auto stored, uint32_t unit) {
      return load<decltype(stored)>(args.operand.data + (tile.first_unit + unit) * sizeof(stored));
    });
  } else {
    load_all(args.operand_dtype, rights, [&](auto stored, uint32_t unit) {
      return args.operand.load<decltype(stored)>(tile.first_unit + unit);
    });
  }

  with_number(args.output_dtype, [&](auto stored) {
    using Stored = decltype(stored);
    Stored* output = reinterpret_cast<Stored*>(gather.output) + tile.first_unit;
#pragma unroll
    for (int i = 0; i < kMixedPerThread; ++i) {
      const uint32_t unit = i * kTileThreads + threadIdx.x;
      const Stored result = convert<Stored>(apply(args.multiply, lefts[i], rights[i]));
      if (unit < tile.num_units) store_streaming(output + unit, result);
    }
  });
}

}  // namespace

extern "C" cudaError_t serrate_combine(const CombineArgs& args, cudaStream_t stream) {
  // No number is narrower than two bytes.
  return with_width<kMaxAccessBytes / 2>(args.gather.unit_bytes / 2, [&](auto halves) {
    using Unit = Word<2 * halves>;
    const auto kernel = !args.operand.data   ? combine_kernel<Unit, false, true>
                        : args.second_source ? combine_kernel<Unit, true, true>
                                             : combine_kernel<Unit, true, false>;
    return launch_gather(kernel, args.gather.extent, Packets<Unit>::kUnitsPerTile, stream, args);
  });
}

extern "C" cudaError_t serrate_combine_mixed(const CombineArgs& args, cudaStream_t stream) {
  return with_number(args.precision, [&](auto element) {
    return launch_gather(mixed_kernel<decltype(element)>, args.gather.extent,
                         kTileThreads * kMixedPerThread, stream, args);
  });
}

}  // namespace serrate::jagged
