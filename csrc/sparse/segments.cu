// Puts segments of the source one after the other: those of one id, and those of a million.
//
// A block owns an equal tile of the output. A tile with one or two segments is copied as *runs*,
// with the widest accesses that they are aligned to, at the speed of memory. In any other tile a
// thread finds the origin of each of its *units*, and the chain of those loads is the limit.

#include <algorithm>

#include "sparse/tile.cuh"

namespace serrate::sparse {

// Where segments begin.
struct Starts {
  Indices offsets;  // one or more
  int64_t omitted;  // 1 if they lack their leading zero

  __device__ int64_t count() const { return offsets.size + omitted - 1; }
  __device__ uint64_t operator[](int64_t segment) const {
    const uint64_t start = offsets[max(segment - omitted, int64_t{0})];
    return segment < omitted ? 0 : start;
  }
};

constexpr uint64_t kNowhere = UINT64_MAX;

struct Moves {
  Indices picks;  // for each segment of the output, that of the source. One or more
  Starts source;
  Starts output;

  // The row of the source, given the last of the output's offsets that `row` has passed. It has no
  // branch, so that a thread's loads overlap.
  __device__ uint64_t origin_of(int64_t row, int64_t passed) const {
    const int64_t segment = clamp(passed + output.omitted, picks.size - 1);
    const uint64_t pick = picks[segment];
    const bool exists = segment == passed + output.omitted && pick < source.count();
    const uint64_t origin = source[exists ? pick : 0] + (row - output[segment]);
    return exists ? origin : kNowhere;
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

constexpr int kInFlight = 8;

// Stores `fetch(i)` to each of `count` places.
template <int PerThread, class Unit, class Fetch>
__device__ void fill(Unit* target, uint32_t count, Fetch fetch) {
  constexpr int kBatch = std::min(PerThread, kInFlight);
  for (uint32_t first = threadIdx.x; first < count; first += kBatch * kTileThreads) {
    Unit units[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) units[i] = fetch(min(first + i * kTileThreads, count - 1));
    finish_issuing_loads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kTileThreads < count) target[first + i * kTileThreads] = units[i];
    }
  }
}

template <class Unit>
constexpr int kUnitsPerThread = std::min<int>(64 / sizeof(Unit), 16);

template <class Unit>
__device__ void copy(Unit* target, const Unit* source, uint32_t count) {
  fill<kUnitsPerThread<Unit>>(target, count, [&](uint32_t i) { return load<Unit>(source + i); });
}

template <class Unit>
struct Run {
  Unit* target;
  const Unit* source;  // null unless all of the run is in it
  uint32_t count;

  __device__ Run(const MoveArgs& args, int64_t begin, int64_t end, int64_t passed)
      : target(static_cast<Unit*>(args.output) + begin), source(nullptr), count(end - begin) {
    const uint64_t width = args.units_per_row.value;
    const auto [row, column] = args.units_per_row.divide(begin);
    const uint64_t origin = args.moves.origin_of(row, passed), first = origin * width + column;
    if (origin < args.num_source_rows && first + count <= args.num_source_rows * width) {
      source = static_cast<const Unit*>(args.source) + first;
    }
  }

  __device__ bool is_whole() const { return source || count == 0; }

  __device__ void move() const {
    const uint32_t bytes = count * sizeof(Unit);
    if ((uintptr_t(target) | uintptr_t(source) | bytes) % sizeof(uint4) != 0) {
      return copy(target, source, count);
    }
    copy(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4*>(source),
         bytes / sizeof(uint4));
  }
};

template <class Unit, int PerThread>
__global__ __launch_bounds__(kTileThreads) void move_kernel(const __grid_constant__ MoveArgs args) {
  constexpr int kTileUnits = kTileThreads * PerThread;
  const Indices& offsets = args.moves.output.offsets;
  const Divisor& width = args.units_per_row;
  const int64_t begin = int64_t{blockIdx.x} * kTileUnits;
  const int64_t end = min(begin + kTileUnits, args.num_units);
  const Division<uint64_t> start = width.divide(begin);
  const int64_t first_row = start.quotient, last_row = width.divide(end - 1).quotient;
  const SegmentRange range = segments_between(first_row, last_row, offsets);

  if (range.last == range.first || range.last == range.first + 1) {
    const int64_t row =
        range.last > range.first ? clamp(offsets[range.last], last_row) : last_row + 1;
    const int64_t middle = min(max(int64_t(row * width.value), begin), end);
    const Run<Unit> front(args, begin, middle, range.first), back(args, middle, end, range.last);
    if (front.is_whole() && back.is_whole()) {
      front.move();
      return back.move();
    }
  }

  const Owners<PerThread> owners(first_row, offsets, range);
  fill<PerThread>(static_cast<Unit*>(args.output) + begin, end - begin, [&](uint32_t unit) {
    const auto [row, column] = width.divide(start.remainder + unit);
    const uint64_t origin = args.moves.origin_of(first_row + row, owners[row]);
    const Unit* source = static_cast<const Unit*>(args.source) + origin * width.value + column;
    return load_or_zeros<Unit>(origin < args.num_source_rows, source);
  });
}

__global__ __launch_bounds__(kTileThreads) void origins_kernel(const OriginsArgs args) {
  const Indices& offsets = args.moves.output.offsets;
  const int64_t row = thread_in_grid(), first = row - threadIdx.x;
  const int64_t last = min(first + kTileThreads, args.output.size) - 1;
  const SegmentRange range = segments_between(first, last, offsets);
  if (row > last) return;
  const uint64_t origin = args.moves.origin_of(row, range.find(row, offsets));
  args.output.set(row, origin == kNowhere ? 0 : origin);
}

}  // namespace

extern "C" cudaError_t serrate_move_segments(const MoveArgs& args, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.unit_bytes, [&](auto bytes) {
    using Unit = Word<bytes>;
    // An output that cannot fill the GPU takes as long as one thread does.
    const bool is_small = args.num_units <= 1 << 18;
    const int per_thread = is_small ? 1 : kUnitsPerThread<Unit>;
    return launch(is_small ? move_kernel<Unit, 1> : move_kernel<Unit, kUnitsPerThread<Unit>>,
                  {ceil_div(args.num_units, kTileThreads * per_thread), kTileThreads}, stream,
                  args);
  });
}

extern "C" cudaError_t serrate_segment_origins(const OriginsArgs& args, cudaStream_t stream) {
  return launch(origins_kernel, Grid::of_threads(args.output.size, kTileThreads), stream, args);
}

}  // namespace serrate::sparse
