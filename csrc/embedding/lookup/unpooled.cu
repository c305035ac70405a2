// The unpooled lookup: output[i] = the row that ids[i] names, in the table of its bag's feature.
//
// Bags do not matter here, only where each feature's ids begin. A block owns consecutive rows of
// the output. It locates them, one id per thread, into shared memory, and then copies vectors of
// four columns, which follow each other in the output whatever the width. Ids outside every bag get
// zeros. Memory limits the speed.

#include "common/divisor.cuh"
#include "common/search.cuh"
#include "embedding/lookup/served_source.cuh"
#include "embedding/tables/output.cuh"

namespace serrate::embedding {

constexpr int kMaxRowsPerBlock = 256;  // [rust]

struct UnpooledArgs {  // [rust]
  Sources sources;
  Indices feature_offsets;  // The position of each feature's first id, and then the last one's end.
  Indices offsets;
  OutputMatrix output;
  FaultCounter faults;
  Divisor dim;
  uint32_t rows_per_block;  // It is at most kMaxRowsPerBlock.
};

namespace {

// These were chosen on an H100.
constexpr int kThreads = 128;
constexpr int kVectorsInFlight = 4;

// Returns the alignment of the rows that this thread has located.
template <class Source, class Row>
__device__ uint32_t locate_rows(const UnpooledArgs& args, int64_t first, uint32_t num_rows,
                                Row* rows) {
  const Indices& offsets = args.feature_offsets;
  Source source = {};
  bool has_source = false;
  uint32_t alignment = args.output.width;
  uint32_t num_faults = 0, faulty_feature = 0;
  int64_t feature = 0, feature_end = 0;
#pragma unroll 1
  for (uint32_t row = threadIdx.x; row < num_rows; row += kThreads) {
    const int64_t position = first + row;
    if (position >= feature_end) {
      feature = SegmentRange::all(offsets).find(position, offsets);
      if (feature == offsets.size - 1 && args.sources.repairs_faults) {
        feature -= position < end_of_bags(args.sources.ids, args.offsets);
      }
      has_source = is_real(feature, offsets);
      source = has_source ? source.of(args.sources, feature, args.output.width) : Source{};
      feature_end = has_source ? offsets[feature + 1] : 0;
      alignment |= source.alignment(args.sources);
    }
    const auto entry = source.fetch(args.sources, position);
    rows[row] = source.readable(args.sources, source.locate(args.sources, entry));
    if (has_source && source.map().is_fault(entry.id)) ++num_faults, faulty_feature = feature;
  }
  if (args.faults.count) args.faults.report(num_faults, faulty_feature);
  return alignment;
}

// The whole grid calls this.
__device__ void check_offsets(const UnpooledArgs& args) {
  const Indices &ids = args.sources.ids, &offsets = args.offsets;
  const uint32_t num_features = args.feature_offsets.size - 1;
  args.faults.check_the_end(ids, offsets, num_features - 1);
#pragma unroll 1
  for (int64_t bag = thread_in_grid(); bag < offsets.size - 1;
       bag += int64_t{gridDim.x} * kThreads) {
    if (offsets[bag] < 0 || offsets[bag] > repaired_offset(ids, offsets, bag + 1)) {
      args.faults.report(1, bag / ((offsets.size - 1) / num_features));
    }
  }
}

template <int N, class Row>
__device__ void copy_rows(const UnpooledArgs& args, int64_t first, uint32_t num_rows,
                          const Row* rows) {
  const int64_t origin = first * args.output.width;
  const uint32_t size = num_rows * args.output.width;
#pragma unroll 1
  for (uint32_t start = threadIdx.x * N; start < size; start += kVectorsInFlight * kThreads * N) {
    Row sources[kVectorsInFlight];
    typename Row::template Bits<N> bits[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const auto [row, column] = args.dim.divide_narrow(start + i * kThreads * N);
      sources[i] = row < num_rows ? rows[row] : Row{};
      bits[i] = sources[i].template load<N>(column);
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const uint32_t element = start + i * kThreads * N;
      if (element < size) {
        args.output.store(origin + element, sources[i].template decode<N>(bits[i]));
      }
    }
  }
}

template <class Source, class Row>
__global__ __launch_bounds__(kThreads) void unpooled_kernel(
    const __grid_constant__ UnpooledArgs args) {
  __shared__ Row rows[kMaxRowsPerBlock];
  constexpr int kWidth = Row::kMaxWidth < 4 ? Row::kMaxWidth : 4;

  const int64_t first = int64_t{blockIdx.x} * args.rows_per_block;
  const uint32_t num_rows = min(args.sources.ids.size - first, int64_t{args.rows_per_block});
  const uint32_t alignment = locate_rows<Source>(args, first, num_rows, rows);
  if (__syncthreads_or(alignment % kWidth)) {
    copy_rows<1>(args, first, num_rows, rows);
  } else {
    copy_rows<kWidth>(args, first, num_rows, rows);
  }
  if (args.faults.count) check_offsets(args);
}

}  // namespace

extern "C" cudaError_t serrate_unpooled_lookup(const UnpooledArgs& args, cudaStream_t stream) {
  if (args.rows_per_block > kMaxRowsPerBlock) return cudaErrorInvalidValue;
  const Grid grid = {ceil_div(args.sources.ids.size, args.rows_per_block), kThreads};
  if (args.sources.served.formats) {
    return launch(unpooled_kernel<ServedSource<true>, AnyServedRow>, grid, stream, args);
  }
  return with_row(args.sources.tables.format, args.sources.has_mixed_formats(), [&](auto row) {
    using Row = decltype(row);
    return launch(unpooled_kernel<GeneralSource<Row>, Row>, grid, stream, args);
  });
}

}  // namespace serrate::embedding
