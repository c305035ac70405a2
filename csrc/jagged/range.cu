// Each element's position in its segment: starts [1, 3, 3] and a size of 6 give [0, 0, 1, 0, 1, 2].
// The last segment ends with the output. Finding the segments limits the speed.

#include "jagged/by_place.cuh"

namespace serrate::jagged {
namespace {

template <class T>
struct Position {
  using Row = T;
  using Unit = T;
  static constexpr int kUnitsPerThread = 16;

  struct Run {
    T first;
    uint32_t step;

    __device__ T operator[](uint32_t row) const { return first + row * step; }
  };

  __device__ Run describe(int64_t segment, T position) const {
    return segment < 0 ? Run{} : Run{position, 1};
  }
  __device__ T start(T position, uint32_t) const { return position; }
  __device__ T finish(T position, T, uint32_t) const { return position; }
};

}  // namespace

extern "C" cudaError_t serrate_offsets_range(const JaggedOutput& output, cudaStream_t stream) {
  return output.offsets.is_int64 ? launch_by_place(output, Position<uint64_t>{}, stream)
                                 : launch_by_place(output, Position<uint32_t>{}, stream);
}

}  // namespace serrate::jagged
