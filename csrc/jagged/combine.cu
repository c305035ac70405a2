// Implements `combine.cuh` for tensors of one dtype, a packet at a time.

#include "jagged/combine.cuh"

namespace serrate::jagged {
namespace {

using jagged::apply;

__device__ __half2 apply(bool multiply, __half2 left, __half2 right) {
  return multiply ? __hmul2_rn(left, right) : __hadd2_rn(left, right);
}

__device__ __nv_bfloat162 apply(bool multiply, __nv_bfloat162 left, __nv_bfloat162 right) {
  return multiply ? __hmul2_rn(left, right) : __hadd2_rn(left, right);
}

// 16-bit floats are processed in pairs. Taken singly, each load would be unpacked, and so waited
// for, before the next one is issued.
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
__device__ Packets<Unit> load_operand(const Tile& tile, const CombineOperand& operand) {
  if (operand.is_packed) return Packets<Unit>::loaded(tile, operand.data);
  return Packets<Unit>::of_units(
      tile, [&](uint32_t unit) { return operand.load<Unit>(tile.first_unit + unit); });
}

// The dtype is a run-time switch, taken once per thread. Without a number of blocks to aim for,
// the compiler spills the loads that are in flight.
template <class Unit, bool kHasOperand, bool kHasSecond>
__global__ __launch_bounds__(
    kTileThreads, (kHasOperand && kHasSecond)
                      ? 8
                      : 10) void combine_kernel(const Tiling tiling,
                                                const __grid_constant__ CombineArgs args) {
  const GatherArgs &first = args.gathers[0], &second = args.gathers[1];
  const Tile tile(tiling);
  // The operand needs no locating, so its loads are in flight while the block locates.
  Packets<Unit> operand, seconds;
  if (kHasOperand) operand = load_operand<Unit>(tile, args.operand);
  const int num_tables = kHasSecond ? args.num_tables : 1;
#pragma unroll 1
  for (int table = 0; table < num_tables; ++table) {
    args.gathers[table].locator.locate({Tile(tiling, table), args.gathers[table].unit_stride});
  }

  auto result = Packets<Unit>::gathered({tile, first.unit_stride}, first);
  if (kHasSecond) {
    seconds = Packets<Unit>::gathered({Tile(tiling, num_tables - 1), second.unit_stride}, second);
  }
  if (kHasOperand) apply<Unit>(args, result, operand);
  if (kHasSecond) apply<Unit>(args, result, seconds);
  result.store(tile, first.output);
}

}  // namespace

extern "C" cudaError_t serrate_combine(const CombineArgs& args, cudaStream_t stream) {
  // No number is narrower than two bytes.
  return with_width<kMaxAccessBytes / 2>(args.gathers[0].unit_bytes / 2, [&](auto halves) {
    using Unit = Word<2 * halves>;
    const auto kernel = !args.operand.data       ? combine_kernel<Unit, false, true>
                        : args.gathers[1].source ? combine_kernel<Unit, true, true>
                                                 : combine_kernel<Unit, true, false>;
    const Tiling tiling(args.gathers[0].shape, Packets<Unit>::kUnitsPerTile);
    return launch_gather(kernel, tiling, args.num_tables, stream, args);
  });
}

}  // namespace serrate::jagged
