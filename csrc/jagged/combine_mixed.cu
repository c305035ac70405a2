// Implements `combine.cuh` for one gather and an operand, of any dtypes. A unit is N elements,
// whatever their size, and a thread converts each as it arrives.

#include "jagged/combine.cuh"

namespace serrate::jagged {
namespace {

template <int N>
constexpr int kMixedPerThread = N == 1 ? 8 : 4;

// Calls `function` with a vector of N elements of the dtype, which the host has checked to fit one
// access.
template <int N, class Function>
__device__ void with_unit(Number dtype, Function function) {
  with_number(dtype, [&](auto element) {
    if constexpr (N * sizeof(element) <= kMaxAccessBytes) function(Vector<decltype(element), N>{});
  });
}

// The units of a tile that one thread owns, converted to T.
template <class T, int N>
struct Converted {
  static constexpr int kCount = kMixedPerThread<N>;

  T at[kCount][N];

  // `load_unit(word, unit)` reads a unit of the tile, as a word of that type.
  template <class LoadUnit>
  __device__ static Converted from(Number dtype, const Tile& tile, LoadUnit load_unit) {
    Converted converted;
    with_unit<N>(dtype,
                 [&](auto unit) { converted.template load<decltype(unit)>(tile, load_unit); });
    return converted;
  }

  template <class Unit, class LoadUnit>
  __device__ void load(const Tile& tile, LoadUnit load_unit) {
    using Bits = Word<sizeof(Unit)>;
    Bits words[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      words[i] = load_unit(Bits{}, min(unit_at(i), tile.num_units - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int k = 0; k < N; ++k) at[i][k] = convert<T>(bit_cast<Unit>(words[i]).at[k]);
    }
  }

  template <class Stored>
  __device__ void store(const Tile& tile, char* output, Vector<Stored, N> unit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int k = 0; k < N; ++k) unit.at[k] = convert<Stored>(at[i][k]);
      const int64_t offset = (tile.first_unit + unit_at(i)) * sizeof(unit);
      if (unit_at(i) < tile.num_units) store_streaming(output + offset, unit);
    }
  }

  __device__ static uint32_t unit_at(int i) { return i * kTileThreads + threadIdx.x; }
};

template <class T, int N>
__global__ __launch_bounds__(kTileThreads) void mixed_kernel(
    const Tiling tiling, const __grid_constant__ CombineArgs args) {
  using Values = Converted<T, N>;
  const GatherArgs& gather = args.gathers[0];
  const CombineOperand& operand = args.operand;
  const Tile tile(tiling);
  const Origins origins = {tile, gather.unit_stride};
  gather.locator.locate(origins);

  Values result = Values::from(args.source_dtype, tile, [&](auto word, uint32_t unit) {
    return origins.load(gather.source, unit, gather.padding_as<decltype(word)>());
  });
  const auto load_packed = [&](auto word, uint32_t unit) {
    return load<decltype(word)>(operand.data + (tile.first_unit + unit) * sizeof(word));
  };
  const auto load_strided = [&](auto word, uint32_t unit) {
    return operand.load<decltype(word)>(tile.first_unit + unit);
  };
  const Values right = operand.is_packed ? Values::from(args.operand_dtype, tile, load_packed)
                                         : Values::from(args.operand_dtype, tile, load_strided);
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
#pragma unroll
    for (int k = 0; k < N; ++k)
      result.at[i][k] = apply(args.multiply, result.at[i][k], right.at[i][k]);
  }
  with_unit<N>(args.output_dtype, [&](auto unit) { result.store(tile, gather.output, unit); });
}

template <class T, int N>
cudaError_t launch_mixed(const CombineArgs& args, cudaStream_t stream) {
  const Tiling tiling(args.gathers[0].shape, kTileThreads * kMixedPerThread<N>);
  return launch_gather(mixed_kernel<T, N>, tiling, 1, stream, args);
}

}  // namespace

extern "C" cudaError_t serrate_combine_mixed(const CombineArgs& args, cudaStream_t stream) {
  // Only what autocast mixes has a wide instance.
  if (args.mixed_width == 4) return launch_mixed<float, 4>(args, stream);
  return with_number(args.precision, [&](auto element) {
    return launch_mixed<decltype(element), 1>(args, stream);
  });
}

}  // namespace serrate::jagged
