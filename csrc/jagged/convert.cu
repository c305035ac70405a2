// Between jagged `values [R, D]` with n levels of offsets, and dense `[B, L1, .., Ln, D]`.
// With offsets [0, 2, 2, 6] and L1 = 3, the rows 0..5 sit at
//
//   0 1 .
//   . . .
//   2 3 4     and row 5 is dropped.
//
// Both directions are gathers, so all that differs is the Locator. Whatever the offsets hold, each
// one yields a row inside its source, or padding.

#include "common/indices.cuh"
#include "jagged/gather.cuh"

namespace serrate::jagged {

constexpr int kMaxLevels = 8;

// Walks down the levels, from a dense position to the row of `values` that sits there.
struct FromJagged {
  struct Level {
    Indices offsets;
    Divisor dense_rows_per_segment;  // this level's max length, times those of the levels below
    uint64_t num_children;           // segments of the next level, or rows of `values`
  };

  Level levels[kMaxLevels];
  int64_t num_levels;
  int64_t row_stride;  // of `values`, in bytes

  __device__ int64_t locate(int64_t dense_row) const {
    auto [item, rest] = levels[0].dense_rows_per_segment.divide(dense_row);
    for (int depth = 0; depth < num_levels; ++depth) {
      Division<uint64_t> position = {rest, 0};
      if (depth + 1 < num_levels) position = levels[depth + 1].dense_rows_per_segment.divide(rest);
      const Level& level = levels[depth];
      const int64_t end = level.offsets[item + 1];
      item = level.offsets[item] + position.quotient;
      if (static_cast<int64_t>(item) >= end || item >= level.num_children) return kPadding;
      rest = position.remainder;
    }
    return item * row_stride;
  }

  __device__ auto for_rows(int64_t, int64_t) const {
    return [this](int64_t dense_row) { return locate(dense_row); };
  }
};

// Searches up the levels, from a row of `values` to its dense position.
//
// A search from scratch would cost every row some twenty dependent loads. So two warps search for
// the tile's first and last row, 32 ways at a time, and the other rows only look between those.
struct FromDense {
  struct Level {
    Indices offsets;  // two or more
    uint64_t max_length;
    int64_t stride;  // of this level's dim in `dense`, in bytes
  };

  Level levels[kMaxLevels];
  int64_t num_levels;
  int64_t batch_stride;  // in bytes

  // The last segment that starts at or before `item`, or 0. The whole warp calls this.
  __device__ static int64_t search_as_warp(const Indices& offsets, int64_t item) {
    const int lane = threadIdx.x % kWarpSize;
    int64_t first = 0;
    for (int64_t count = offsets.size - 1; count > 1;) {
      const int64_t step = ceil_div(count, kWarpSize);
      const bool has_started = lane * step < count && offsets[first + lane * step] <= item;
      const int64_t skipped = max(__popc(__ballot_sync(kWholeWarp, has_started)) - 1, 0) * step;
      first += skipped;
      count = min(step, count - skipped);
    }
    return first;
  }

  // The same among the segments first..last, by one thread.
  __device__ static int64_t search(const Indices& offsets, int64_t item, int64_t first,
                                   int64_t last) {
    while (first < last) {
      const int64_t middle = (first + last + 1) >> 1;
      if (offsets[middle] <= item) {
        first = middle;
      } else {
        last = middle - 1;
      }
    }
    return first;
  }

  __device__ int64_t locate(int64_t item, const int64_t (&bounds)[kMaxLevels][2]) const {
    int64_t offset = 0;
    for (int depth = num_levels - 1; depth >= 0; --depth) {
      const Level& level = levels[depth];
      const int64_t segment = search(level.offsets, item, bounds[depth][0], bounds[depth][1]);
      const int64_t end = level.offsets[segment + 1];
      const uint64_t position = static_cast<uint64_t>(item) - level.offsets[segment];
      if (item >= end || position >= level.max_length) return kPadding;
      offset += position * level.stride;
      item = segment;
    }
    return offset + item * batch_stride;
  }

  __device__ auto for_rows(int64_t first_row, int64_t last_row) const {
    __shared__ int64_t bounds[kMaxLevels][2];
    if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
      int64_t item = warp == 0 ? first_row : last_row;
      for (int depth = num_levels - 1; depth >= 0; --depth) {
        item = search_as_warp(levels[depth].offsets, item);
        if (threadIdx.x % kWarpSize == 0) bounds[depth][warp] = item;
      }
    }
    __syncthreads();
    return [this](int64_t row) { return locate(row, bounds); };
  }
};

template <class Locator>
struct ConvertArgs {
  Gather gather;
  Locator locator;
};

static_assert(sizeof(ConvertArgs<FromJagged>) == 536);
static_assert(sizeof(ConvertArgs<FromDense>) == 472);

extern "C" cudaError_t serrate_to_dense(const ConvertArgs<FromJagged>& args, cudaStream_t stream) {
  return launch_gather(args.gather, args.locator, stream);
}

extern "C" cudaError_t serrate_to_jagged(const ConvertArgs<FromDense>& args, cudaStream_t stream) {
  return launch_gather(args.gather, args.locator, stream);
}

}  // namespace serrate::jagged
