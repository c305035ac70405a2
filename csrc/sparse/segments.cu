// Concatenates picked segments of a source, whether they have one id each or a million.
//
// A block owns an equal tile of the output. A tile that spans one or two segments is copied as
// contiguous *runs*, with the widest accesses that their alignment allows, at the speed of memory.
// In any other tile, a thread looks up the source of each vector that it copies, and that chain of
// loads limits the speed.

#include <algorithm>

#include "sparse/tile.cuh"

namespace serrate::sparse {

// The row at which each segment begins, followed by the last segment's end.
struct StartsArgs {     // [rust]
  Indices offsets;      // There is at least one offset.
  int64_t num_omitted;  // This is 1 if the offsets lack their leading zero, and otherwise 0.

  __device__ int64_t count() const { return offsets.size + num_omitted - 1; }
  __device__ uint64_t operator[](int64_t segment) const {
    const uint64_t start = offsets[max(segment - num_omitted, int64_t{0})];
    return segment < num_omitted ? 0 : start;
  }
};

constexpr uint64_t kNoOrigin = UINT64_MAX;

struct MovesArgs {  // [rust]
  Indices picks;    // The source segment of each output segment. There is at least one.
  StartsArgs source;
  StartsArgs output;

  // Returns the source row of an output row. `passed` is the index of the last output offset at or
  // before `row`. The function has no branch, so that a thread's loads overlap.
  __device__ uint64_t origin_of(int64_t row, int64_t passed, uint64_t missing = kNoOrigin) const {
    const int64_t segment = clamp(passed + output.num_omitted, picks.size - 1);
    const uint64_t pick = picks[segment];
    const bool exists = segment == passed + output.num_omitted && pick < source.count();
    const uint64_t origin = source[exists ? pick : 0] + (row - output[segment]);
    return exists ? origin : missing;
  }
};

struct CopySegmentsArgs {  // [rust]
  MovesArgs moves;
  const void* source;  // The source is contiguous.
  uint64_t num_source_rows;
  void* output;  // A row that has no origin gets zeros.
  int64_t num_vectors;
  Divisor vectors_per_row;
  uint32_t vector_bytes;
  bool is_small;  // A small output gets a thread for each vector.
};

struct OriginsArgs {  // [rust]
  MovesArgs moves;
  MutableIndices output;
};

namespace {

constexpr int kInFlight = 8;

// Sets target[i] = fetch(i) for each i below `count`.
template <int PerThread, class Vec, class Fetch>
__device__ void fill(Vec* target, uint32_t count, Fetch fetch) {
  constexpr int kBatch = std::min(PerThread, kInFlight);
  for (uint32_t first = threadIdx.x; first < count; first += kBatch * kTileThreads) {
    Vec vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) vectors[i] = fetch(min(first + i * kTileThreads, count - 1));
    finish_issuing_loads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kTileThreads < count) target[first + i * kTileThreads] = vectors[i];
    }
  }
}

template <class Vec>
constexpr int kVectorsPerThread = std::min<int>(64 / sizeof(Vec), 16);

template <class Vec>
__device__ void copy(Vec* target, const Vec* source, uint32_t count) {
  fill<kVectorsPerThread<Vec>>(target, count, [&](uint32_t i) { return load<Vec>(source + i); });
}

// The part of a tile that lies in one segment.
template <class Vec>
struct Run {
  Vec* target;
  const Vec* source;  // This is null unless the whole run lies inside the source.
  uint32_t count;

  __device__ Run(const CopySegmentsArgs& args, int64_t begin, int64_t end, int64_t passed)
      : target(static_cast<Vec*>(args.output) + begin), source(nullptr), count(end - begin) {
    const uint64_t width = args.vectors_per_row.value;
    const auto [row, column] = args.vectors_per_row.divide(begin);
    const uint64_t origin = args.moves.origin_of(row, passed), first = origin * width + column;
    if (origin < args.num_source_rows && first + count <= args.num_source_rows * width) {
      source = static_cast<const Vec*>(args.source) + first;
    }
  }

  __device__ bool is_in_source() const { return source || count == 0; }

  __device__ void move() const {
    const uint32_t bytes = count * sizeof(Vec);
    if ((uintptr_t(target) | uintptr_t(source) | bytes) % sizeof(uint4) != 0) {
      return copy(target, source, count);
    }
    copy(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4*>(source),
         bytes / sizeof(uint4));
  }
};

template <class Vec, int PerThread>
__global__ __launch_bounds__(kTileThreads) void copy_kernel(
    const __grid_constant__ CopySegmentsArgs args) {
  constexpr int kTileVectors = kTileThreads * PerThread;
  const Indices& offsets = args.moves.output.offsets;
  const Divisor& width = args.vectors_per_row;
  const int64_t begin = int64_t{blockIdx.x} * kTileVectors;
  const int64_t end = min(begin + kTileVectors, args.num_vectors);
  const Division<uint64_t> start = width.divide(begin);
  const int64_t first_row = start.quotient, last_row = width.divide(end - 1).quotient;
  const SegmentRange range = segments_between(first_row, last_row, offsets);

  if (range.last == range.first || range.last == range.first + 1) {
    const int64_t row =
        range.last > range.first ? clamp(offsets[range.last], last_row) : last_row + 1;
    const int64_t middle = min(max(int64_t(row * width.value), begin), end);
    const Run<Vec> front(args, begin, middle, range.first), back(args, middle, end, range.last);
    if (front.is_in_source() && back.is_in_source()) {
      front.move();
      return back.move();
    }
  }

  // With a thread for each segment, that works out once where the tile's first row would come from.
  __shared__ uint64_t origins[kTileThreads];
  const bool are_few = PerThread > 1 && uint64_t(range.last - range.first) < kTileThreads;
  if (are_few && threadIdx.x <= range.last - range.first) {
    origins[threadIdx.x] =
        args.moves.origin_of(first_row, range.first + threadIdx.x, kNoOrigin / 2);
  }
  const SegmentMap<PerThread> segments(first_row, offsets, range);
  const auto fill_from = [&](auto origin_of) {
    fill<PerThread>(static_cast<Vec*>(args.output) + begin, end - begin, [&](uint32_t index) {
      const auto [row, column] = width.divide(start.remainder + index);
      const uint64_t origin = origin_of(row);
      const Vec* source = static_cast<const Vec*>(args.source) + origin * width.value + column;
      return load_or_zeros<Vec>(origin < args.num_source_rows, source);
    });
  };
  if (are_few) {
    fill_from([&](uint32_t row) { return origins[uint32_t(segments[row] - range.first)] + row; });
  } else {
    fill_from([&](uint32_t row) { return args.moves.origin_of(first_row + row, segments[row]); });
  }
}

__global__ __launch_bounds__(kTileThreads) void origins_kernel(const OriginsArgs args) {
  const Indices& offsets = args.moves.output.offsets;
  const int64_t row = thread_in_grid(), first = row - threadIdx.x;
  const int64_t last = min(first + kTileThreads, args.output.size) - 1;
  const SegmentRange range = segments_between(first, last, offsets);
  if (row > last) return;
  const uint64_t origin = args.moves.origin_of(row, range.find(row, offsets));
  args.output.set(row, origin == kNoOrigin ? 0 : origin);
}

}  // namespace

extern "C" cudaError_t serrate_copy_segments(const CopySegmentsArgs& args, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.vector_bytes, [&](auto bytes) {
    using Vec = Word<bytes>;
    const int per_thread = args.is_small ? 1 : kVectorsPerThread<Vec>;
    const auto kernel =
        args.is_small ? copy_kernel<Vec, 1> : copy_kernel<Vec, kVectorsPerThread<Vec>>;
    const Grid grid = {ceil_div(args.num_vectors, kTileThreads * per_thread), kTileThreads};
    return launch(kernel, grid, stream, args);
  });
}

extern "C" cudaError_t serrate_segment_origins(const OriginsArgs& args, cudaStream_t stream) {
  return launch(origins_kernel, Grid::of_threads(args.output.size, kTileThreads), stream, args);
}

}  // namespace serrate::sparse
