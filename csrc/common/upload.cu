// Copies small tables from the host to the GPU as kernel parameters. Unlike a memcpy, that never
// waits for the stream, and a CUDA graph keeps its own copy of the tables.

#include <algorithm>
#include <cstring>

#include "common/launch.cuh"

namespace serrate {

constexpr int kMaxTables = 3;  // [rust]

// Where the tables go. They lie back to back in the source.
struct UploadTargets {  // [rust: Default]
  int64_t* tables[kMaxTables];
  int64_t sizes[kMaxTables];  // The sizes are in words.

  __device__ void set(int64_t position, int64_t word) const {
#pragma unroll
    for (int table = 0; table < kMaxTables; position -= sizes[table++]) {
      if (0 <= position && position < sizes[table]) tables[table][position] = word;
    }
  }
};

struct UploadArgs {       // [rust]
  const int64_t* source;  // This points to host memory.
  int64_t size;
  UploadTargets targets;
};

namespace {

// The words that one launch carries.
template <int Capacity>
struct Parcel {
  UploadTargets targets;
  int64_t first;
  int64_t size;
  int64_t words[Capacity];
};

template <int Capacity>
__global__ void upload_kernel(const __grid_constant__ Parcel<Capacity> parcel) {
  const int64_t index = thread_in_grid();
  if (index < parcel.size) parcel.targets.set(parcel.first + index, parcel.words[index]);
}

template <int Capacity>
cudaError_t upload_in_parcels(const UploadArgs& args, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  for (int64_t first = 0; first < args.size && status == cudaSuccess; first += Capacity) {
    Parcel<Capacity> parcel = {args.targets, first, std::min<int64_t>(args.size - first, Capacity)};
    std::copy_n(args.source + first, parcel.size, parcel.words);
    // A warp reads parameters one address at a time, so the warps go to different multiprocessors.
    status =
        launch(upload_kernel<Capacity>, Grid::of_threads(parcel.size, kWarpSize), stream, parcel);
  }
  return status;
}

}  // namespace

// A launch copies the whole parcel, used or not, so a small table gets a small one. The limit for
// parameters is just below 32 KiB.
extern "C" cudaError_t serrate_upload(const UploadArgs& args, cudaStream_t stream) {
  constexpr int kSmall = 256, kMedium = 1024, kLarge = 4000;
  if (args.size <= kSmall) return upload_in_parcels<kSmall>(args, stream);
  if (args.size <= kMedium) return upload_in_parcels<kMedium>(args, stream);
  return upload_in_parcels<kLarge>(args, stream);
}

}  // namespace serrate
