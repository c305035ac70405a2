// A plain gather, which pads, unpads or selects segments or rows of any dtype.
//
// Memory limits the speed, except for a jagged output with rows of a few bytes, where finding each
// row's segment does.

#include "jagged/gather.cuh"

namespace serrate::jagged {
namespace {

template <class Unit>
__global__ __launch_bounds__(kTileThreads) void copy_kernel(
    const Tiling tiling, const __grid_constant__ GatherArgs gather) {
  const Tile tile(tiling);
  const Origins origins = {tile, gather.unit_stride};
  gather.locator.locate(origins);
  Packets<Unit>::gathered(origins, gather).store(tile, gather.output);
}

}  // namespace

extern "C" cudaError_t serrate_copy(const GatherArgs& gather, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(gather.unit_bytes, [&](auto bytes) {
    using Unit = Word<bytes>;
    const Tiling tiling(gather.shape, Packets<Unit>::kUnitsPerTile);
    return launch_gather(copy_kernel<Unit>, tiling, 1, stream, gather);
  });
}

}  // namespace serrate::jagged
