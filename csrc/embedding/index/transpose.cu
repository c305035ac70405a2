// Gives each id its row among the rows of all tables, and an "info" that says where it came from.
//
// A block owns a tile of ids, as `batch/ids.cuh` describes. Memory limits the speed.

#include "common/divisor.cuh"
#include "embedding/batch/ids.cuh"

namespace serrate::embedding {

enum class Info : uint8_t {  // [rust]
  kSample,                   // The info is feature * info_stride + sample.
  kMapped,                   // It is the bag's entry in bag_infos.
  kPosition,                 // It is position * info_stride + feature.
  kPositionInBag,            // It is the same, with the position counted from the bag's start.
};

struct LinearizeArgs {  // [rust]
  Indices ids;
  Indices offsets;
  Indices first_rows;  // The first row of each feature's table, and then the number of rows.
  Indices bag_infos;   // A variable batch has these, which hold each bag's feature.
  MutableIndices rows;
  MutableIndices infos;
  Divisor batch_size;
  uint64_t info_stride;
  uint32_t feature_shift;  // This shift leaves the feature of a bag's info.
  uint32_t num_multiprocessors;
  Info info;
};

namespace {

// A negative id, or one outside every bag, gets the row after the last and the info -1.
__device__ void linearize(const LinearizeArgs& args, int64_t position, int64_t id, int64_t bag) {
  const uint64_t num_features = args.first_rows.size - 1;
  auto [feature, sample] = args.batch_size.divide_narrow(bag);
  uint32_t bag_info = 0;
  if (args.bag_infos.size > 0 && is_real(bag, args.offsets)) {
    bag_info = args.bag_infos[bag];
    feature = uint64_t{bag_info} >> args.feature_shift;
  }
  if (id < 0 || !is_real(bag, args.offsets) || feature >= num_features) {
    args.rows.set(position, args.first_rows[num_features]);
    return args.infos.set(position, -1);
  }
  const uint64_t index =
      position - (args.info == Info::kPositionInBag ? uint64_t(args.offsets[bag]) : 0);
  args.rows.set(position, static_cast<uint64_t>(args.first_rows[feature]) + id);
  args.infos.set(position, args.info == Info::kSample   ? feature * args.info_stride + sample
                           : args.info == Info::kMapped ? bag_info
                                                        : index * args.info_stride + feature);
}

__global__ __launch_bounds__(IdTiles::kThreads, IdTiles::kBlocksPerSm) void linearize_kernel(
    const __grid_constant__ LinearizeArgs args, const IdTiles tiles) {
  const auto visit = [&](uint32_t position, int64_t id, uint32_t bag, int) {
    linearize(args, position, id, bag == IdTiles::kBeforeAllBags ? -1 : int64_t{bag});
  };
  tiles.for_each(args.ids, args.offsets, [](uint32_t) { return 0; }, visit);
}

}  // namespace

extern "C" cudaError_t serrate_linearize(const LinearizeArgs& args, cudaStream_t stream) {
  const IdTiles tiles = IdTiles::of(args.ids, args.num_multiprocessors);
  return launch(linearize_kernel, tiles.grid_for(args.ids), stream, args, tiles);
}

}  // namespace serrate::embedding
