// Moves *bands* of columns from some matrices to others. Where bands overlap in a target they are
// added in their order, and a column without one is zero, so reversed bands give the gradient.
//
// A block owns some rows of a *strip* of a target, and a lane a *packet* of that strip's columns.
// The bands are in the GPU's memory, so the block first surveys those that touch its strip. What a
// lane then learns holds for all its rows, and memory limits the speed.

#include <algorithm>

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "common/number.cuh"
#include "sparse/table.cuh"

namespace serrate::sparse {

struct Matrix {
  void* data;
  int64_t stride;  // in elements
  uint64_t width;
  int64_t first_strip;  // of a target. For a source, -1
};

struct Place {
  uint64_t matrix;
  uint64_t column;
};

struct Band {
  Place source;
  Place target;
  uint64_t width;
};

struct Bands {
  // Without `permute`, rows of six: two matrices, two columns, the width, and one that is unused.
  Indices offsets;
  // Or, between two matrices, band j is the source's `permute[j]`.
  Indices permute;
  Indices permuted_offsets;
  uint32_t count;  // their marks must fit shared memory
  bool is_reversed;

  __device__ Band operator[](uint32_t j) const {
    Band band = {};
    if (!permute.data) {
      const auto field = [&](int i) -> uint64_t { return offsets[6 * j + i]; };
      band = {{field(0), field(2)}, {field(1), field(3)}, field(4)};
    } else if (const uint64_t pick = permute[j]; pick < offsets.size - 1) {
      const uint64_t column = offsets[pick];
      band = {{0, column}, {0, uint64_t(permuted_offsets[j])}, offsets[pick + 1] - column};
    }
    return is_reversed ? Band{band.target, band.source, band.width} : band;
  }
};

struct ColumnsArgs {
  Table<Matrix> matrices;  // the sources, then the targets
  uint64_t num_sources;
  Bands bands;
  int64_t num_rows;
  int64_t num_strips;
  VectorType packet;  // every row is aligned to it
};

static_assert(sizeof(ColumnsArgs) == 3736);

namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kCopiesInFlight = 8;
constexpr int kSumsInFlight = 4;

// The bands that touch a packet.
struct Touching {
  uint32_t count;
  uint32_t first;
  uint32_t last;
};

__device__ bool overlaps(const Band& band, uint64_t begin, uint64_t end) {
  return max(band.target.column, begin) < min(band.target.column + band.width, end);
}

// A bit for each band that touches the block's strip, and lies inside its matrices.
__device__ uint32_t* marks() {
  extern __shared__ uint32_t words[];
  return words;
}

// Marks the strip's bands, and returns those of the lane's packet. The whole block calls this.
template <int N>
__device__ Touching survey(const ColumnsArgs& args, const Matrix& target, uint64_t begin) {
  __shared__ Touching packets[kWarpSize];
  if (threadIdx.x < kWarpSize) packets[threadIdx.x] = {0, UINT32_MAX, 0};
  __syncthreads();

  const auto fits = [](const Place& place, uint64_t width, const Matrix& matrix) {
    return place.column <= matrix.width && width <= matrix.width - place.column;
  };
  const uint64_t number = &target - &args.matrices[args.num_sources], end = begin + kWarpSize * N;
  const uint32_t lane = threadIdx.x % kWarpSize;
  for (uint32_t base = threadIdx.x - lane; base < args.bands.count; base += kThreads) {
    const Band band = base + lane < args.bands.count ? args.bands[base + lane] : Band{};
    const bool touches = band.target.matrix == number && overlaps(band, begin, end) &&
                         band.source.matrix < args.num_sources &&
                         fits(band.source, band.width, args.matrices[band.source.matrix]) &&
                         fits(band.target, band.width, target);
    const uint32_t bits = __ballot_sync(kWholeWarp, touches);
    if (lane == 0) marks()[base / kWarpSize] = bits;

    const uint32_t first = (max(band.target.column, begin) - begin) / N;
    const uint32_t last = (min(band.target.column + band.width, end) - 1 - begin) / N;
    const uint32_t covered = touches ? (2u << last) - (1u << first) : 0;
    for (uint32_t owners = bits; owners != 0; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      if (__shfl_sync(kWholeWarp, covered, owner) >> lane & 1) {
        atomicAdd(&packets[lane].count, 1);
        atomicMin(&packets[lane].first, base + owner);
        atomicMax(&packets[lane].last, base + owner);
      }
    }
  }
  __syncthreads();
  return packets[lane];
}

// The first marked band after `j` that touches these columns. There must be one.
__device__ uint32_t next_band(const Bands& bands, uint32_t j, uint64_t begin, uint64_t end) {
  while (true) {
    const uint32_t bits = marks()[(j + 1) / kWarpSize] >> (j + 1) % kWarpSize;
    j += bits ? __ffs(bits) : kWarpSize - (j + 1) % kWarpSize;
    if (bits && overlaps(bands[j], begin, end)) return j;
  }
}

// What one band gives to a packet.
template <class T, int N>
struct Share {
  const T* first;  // where the packet's first column would be, in row 0
  int64_t stride;
  uint32_t mask;  // of the columns that it has
  bool is_one_load;

  __device__ Share(const ColumnsArgs& args, const Band& band, int64_t column) {
    const Matrix& source = args.matrices[band.source.matrix];
    const int64_t skipped = column - band.target.column;
    first = static_cast<const T*>(source.data) + (band.source.column + skipped);
    stride = source.stride;
    mask = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) mask |= uint32_t(uint64_t(skipped + k) < band.width) << k;
    is_one_load = mask == (1 << N) - 1 && (band.source.column + skipped) % N == 0;
  }

  // The warp's i-th row from `row` on. Those past the last repeat it.
  __device__ const T* address(int64_t row, int i, int64_t last_row) const {
    return first + min(row + i * kWarps, last_row) * stride;
  }

  template <int Count>
  __device__ void read_whole(Vector<T, N> (&packets)[Count], int64_t row, int64_t last_row) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) packets[i] = load<Vector<T, N>>(address(row, i, last_row));
  }

  template <int Count>
  __device__ void read(Vector<T, N> (&packets)[Count], int64_t row, int64_t last_row) const {
    if (is_one_load) return read_whole(packets, row, last_row);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        packets[i].at[k] = load_or_zeros<T>(mask >> k & 1, address(row, i, last_row) + k);
      }
    }
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads,
                             3) void columns_kernel(const __grid_constant__ ColumnsArgs args,
                                                    const int rows_per_block) {
  using Packet = Vector<T, N>;
  const uint32_t strip = blockIdx.x % uint32_t(args.num_strips);
  const Matrix& target = args.matrices.find(&Matrix::first_strip, strip);
  const uint64_t begin = (strip - target.first_strip) * kWarpSize * N;
  const uint64_t column = begin + threadIdx.x % kWarpSize * N;
  const Touching touching = survey<N>(args, target, begin);
  const bool is_inside = column < target.width;

  const int64_t block_row = int64_t{blockIdx.x / uint32_t(args.num_strips)} * rows_per_block;
  const int64_t first_row = block_row + threadIdx.x / kWarpSize;
  const int64_t last_row = min(block_row + rows_per_block, args.num_rows) - 1;
  T* const output = static_cast<T*>(target.data) + column;
  const int64_t stride = target.stride;
  const auto store = [&](int64_t row, const Packet& packet) {
    if (is_inside && row <= last_row) *reinterpret_cast<Packet*>(output + row * stride) = packet;
  };

  // The lanes of a warp keep together, or their accesses would not coalesce.
  const Share<T, N> lone(args, touching.count == 1 ? args.bands[touching.first] : Band{}, column);
  if (__all_sync(kWholeWarp, lone.is_one_load || !is_inside)) {
    if (!is_inside) return;
    for (int64_t row = first_row; row <= last_row; row += kCopiesInFlight * kWarps) {
      Packet packets[kCopiesInFlight];
      lone.read_whole(packets, row, last_row);
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) store(row + i * kWarps, packets[i]);
    }
    return;
  }

  for (int64_t row = first_row; row <= last_row; row += kSumsInFlight * kWarps) {
    Packet sums[kSumsInFlight] = {};
    uint32_t filled = 0, j = touching.first;
    for (uint32_t done = 0; __any_sync(kWholeWarp, done < touching.count); ++done) {
      if (done > 0 && done + 1 < touching.count) j = next_band(args.bands, j, column, column + N);
      __syncwarp();
      if (done >= touching.count) continue;
      const Share<T, N> share(args, args.bands[done + 1 < touching.count ? j : touching.last],
                              column);
      Packet terms[kSumsInFlight];
      share.read(terms, row, last_row);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (!(share.mask >> k & 1)) continue;
#pragma unroll
        for (int i = 0; i < kSumsInFlight; ++i) {
          // A first term keeps its bits, as those of -0.0 and of a NaN.
          T& sum = sums[i].at[k];
          sum = filled >> k & 1 ? T(widen(sum) + widen(terms[i].at[k])) : terms[i].at[k];
        }
      }
      filled |= share.mask;
    }
#pragma unroll
    for (int i = 0; i < kSumsInFlight; ++i) store(row + i * kWarps, sums[i]);
  }
}

}  // namespace

// A packet has one element, or as many as four that fit 16 bytes.
extern "C" cudaError_t serrate_move_columns(const ColumnsArgs& args, cudaStream_t stream) {
  // Marking many bands takes long enough to want more rows in return.
  const int rounds = std::min<int64_t>(ceil_div(args.bands.count + 1, kThreads), 4);
  const int rows_per_block = rounds * kCopiesInFlight * kWarps;
  const Grid grid = {args.num_strips * ceil_div(args.num_rows, rows_per_block), kThreads,
                     ceil_div(args.bands.count, kWarpSize) * sizeof(uint32_t)};
  return with_number(args.packet.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kWidest = std::min<int>(kMaxAccessBytes / sizeof(T), 4);
    const auto kernel = args.packet.width > 1 ? columns_kernel<T, kWidest> : columns_kernel<T, 1>;
    return launch(kernel, grid, stream, args, rows_per_block);
  });
}

}  // namespace serrate::sparse
