// Puts segments of the source one after the other: those of one id, and those of a million.
//
// A block owns an equal tile of the output, and a thread some *packets* of up to four units. A
// packet that comes from one aligned place is one load, so long segments move at the speed of
// memory. For short ones, the searches for their rows are the limit.

#include <algorithm>

#include "common/access.cuh"
#include "sparse/bags.cuh"

namespace serrate::sparse {

// Where segments begin.
struct Starts {
  Indices offsets;
  int64_t omitted;  // 1 if the offsets lack their leading zero

  __device__ int64_t count() const { return offsets.size + omitted - 1; }
  __device__ uint64_t operator[](int64_t segment) const {
    return segment < omitted ? 0 : offsets[segment - omitted];
  }
};

// The rows of the source from `first` on.
struct Origin {
  uint64_t first;
  uint64_t count;
};

struct Moves {
  Indices picks;  // for each segment of the output, that of the source
  Starts source;
  Starts output;

  // Has no rows for one that is in no segment, or in one whose pick is out of range.
  __device__ Origin origin_of(int64_t row, const SegmentRange& range) const {
    const int64_t segment = range.find(row, output.offsets) + output.omitted;
    if (segment < 0 || segment >= picks.size) return {};
    const uint64_t pick = picks[segment];
    if (pick >= source.count()) return {};
    return {source[pick] + (row - output[segment]), output[segment + 1] - row};
  }
};

struct MoveArgs {
  Moves moves;
  const void* source;  // contiguous
  uint64_t num_source_rows;
  void* output;  // a row without an origin gets zeros
  int64_t num_units;
  Divisor units_per_row;
  uint32_t unit_bytes;
};

struct OriginsArgs {
  Moves moves;
  MutableIndices output;
};

static_assert(sizeof(MoveArgs) == 168 && sizeof(OriginsArgs) == 144);

namespace {

constexpr int kThreads = 256;
constexpr int kPacketsPerThread = 4;

template <class Unit>
struct Mover {
  static constexpr int kPacketUnits = std::min<int>(kMaxAccessBytes / sizeof(Unit), 4);
  static constexpr int kTileUnits = kThreads * kPacketsPerThread * kPacketUnits;
  using Packet = Vector<Unit, kPacketUnits>;

  // Units that follow each other in the source, counted as far as a packet needs.
  struct Run {
    const Unit* next;  // null for zeros
    uint32_t count;
  };

  const MoveArgs& args;
  SegmentRange range;

  __device__ Run run_at(int64_t unit) const {
    const auto [row, column] = args.units_per_row.divide(unit);
    const Origin origin = args.moves.origin_of(row, range);
    if (origin.count == 0 || origin.first >= args.num_source_rows) return {nullptr, 1};
    const uint64_t width = args.units_per_row.value;
    const uint64_t num_rows = min(origin.count, args.num_source_rows - origin.first);
    return {static_cast<const Unit*>(args.source) + origin.first * width + column,
            static_cast<uint32_t>(min(num_rows * width - column, uint64_t{kPacketUnits}))};
  }

  __device__ Packet fetch(Run run, int64_t unit, int64_t last) const {
    if (run.next && run.count == kPacketUnits && uintptr_t(run.next) % sizeof(Packet) == 0) {
      return load<Packet>(run.next);
    }
    Packet packet;
#pragma unroll
    for (int k = 0; k < kPacketUnits; ++k) {
      if (k > 0 && run.count == 0) run = run_at(min(unit + k, last));
      packet.at[k] = load_or_zeros<Unit>(run.next, run.next);
      if (--run.count > 0) ++run.next;
    }
    return packet;
  }
};

template <class Unit>
__global__ __launch_bounds__(kThreads) void move_kernel(const __grid_constant__ MoveArgs args) {
  using Mover = Mover<Unit>;
  constexpr int kPacketUnits = Mover::kPacketUnits;
  const int64_t first = int64_t{blockIdx.x} * Mover::kTileUnits;
  const int64_t last = min(first + Mover::kTileUnits, args.num_units) - 1;
  const auto row_of = [&](int64_t unit) { return args.units_per_row.divide(unit).quotient; };
  const auto unit = [&](int i) { return first + (i * kThreads + threadIdx.x) * kPacketUnits; };
  const Mover mover = {args,
                       segments_between(row_of(first), row_of(last), args.moves.output.offsets)};

  typename Mover::Run runs[kPacketsPerThread];
  typename Mover::Packet packets[kPacketsPerThread];
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) runs[i] = mover.run_at(min(unit(i), last));
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) packets[i] = mover.fetch(runs[i], unit(i), last);
#pragma unroll
  for (int i = 0; i < kPacketsPerThread; ++i) {
    Unit* target = static_cast<Unit*>(args.output) + unit(i);
    if (unit(i) + kPacketUnits - 1 <= last) {
      *reinterpret_cast<typename Mover::Packet*>(target) = packets[i];
      continue;
    }
#pragma unroll
    for (int k = 0; k < kPacketUnits - 1; ++k) {
      if (unit(i) + k <= last) target[k] = packets[i].at[k];
    }
  }
}

__global__ __launch_bounds__(kThreads) void origins_kernel(const OriginsArgs args) {
  const int64_t row = thread_in_grid(), first = row - threadIdx.x;
  const int64_t last = min(first + kThreads, args.output.size) - 1;
  const SegmentRange range = segments_between(first, last, args.moves.output.offsets);
  if (row <= last) args.output.set(row, args.moves.origin_of(row, range).first);
}

}  // namespace

extern "C" cudaError_t serrate_move_segments(const MoveArgs& args, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.unit_bytes, [&](auto bytes) {
    using Unit = Word<bytes>;
    const Grid grid = {ceil_div(args.num_units, Mover<Unit>::kTileUnits), kThreads};
    return launch(move_kernel<Unit>, grid, stream, args);
  });
}

extern "C" cudaError_t serrate_segment_origins(const OriginsArgs& args, cudaStream_t stream) {
  return launch(origins_kernel, Grid::of_threads(args.output.size, kThreads), stream, args);
}

}  // namespace serrate::sparse
