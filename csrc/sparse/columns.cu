// Moves *bands* of columns from some matrices to others. Where bands overlap in a target they are
// added in their order, and a column without one is zero, so reversed bands give the gradient.
//
// A block owns some rows of a *strip* of a target, and a lane a *packet* of that strip's columns.
// The bands are in the GPU's memory, so the block first marks those that touch its strip. What a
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

// The bands that touch the block's strip, and lie inside their matrices.
class Marks {
 public:
  // The whole block calls this.
  __device__ Marks(const ColumnsArgs& args, const Matrix& target, uint64_t begin, uint64_t end)
      : bands_(args.bands) {
    const auto fits = [](const Place& place, uint64_t width, const Matrix& matrix) {
      return place.column <= matrix.width && width <= matrix.width - place.column;
    };
    const uint64_t number = &target - &args.matrices[args.num_sources];
    for (uint32_t j = threadIdx.x; j - j % kWarpSize < bands_.count; j += kThreads) {
      const Band band = j < bands_.count ? bands_[j] : Band{};
      const bool touches = band.target.matrix == number && overlaps(band, begin, end) &&
                           band.source.matrix < args.num_sources &&
                           fits(band.source, band.width, args.matrices[band.source.matrix]) &&
                           fits(band.target, band.width, target);
      const uint32_t bits = __ballot_sync(kWholeWarp, touches);
      if (j % kWarpSize == 0) words()[j / kWarpSize] = bits;
    }
    __syncthreads();
  }

  // Finds the first band from `j` on that touches these columns, and moves `j` past it.
  __device__ bool next(uint32_t& j, uint64_t begin, uint64_t end, Band& band) const {
    while (j < bands_.count) {
      const uint32_t bits = words()[j / kWarpSize] >> j % kWarpSize;
      if (bits == 0) {
        j += kWarpSize - j % kWarpSize;
        continue;
      }
      j += __ffs(bits);
      band = bands_[j - 1];
      if (overlaps(band, begin, end)) return true;
    }
    return false;
  }

 private:
  __device__ static bool overlaps(const Band& band, uint64_t begin, uint64_t end) {
    return max(band.target.column, begin) < min(band.target.column + band.width, end);
  }

  __device__ static uint32_t* words() {
    extern __shared__ uint32_t marks[];
    return marks;
  }

  const Bands& bands_;
};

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

  __device__ Vector<T, N> of_row(int64_t row) const {
    const T* address = first + row * stride;
    if (is_one_load) return load<Vector<T, N>>(address);
    Vector<T, N> packet;
#pragma unroll
    for (int k = 0; k < N; ++k) packet.at[k] = load_or_zeros<T>(mask >> k & 1, address + k);
    return packet;
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads) void columns_kernel(const __grid_constant__ ColumnsArgs args,
                                                           const int rows_per_block) {
  using Packet = Vector<T, N>;
  const uint32_t strip = blockIdx.x % uint32_t(args.num_strips);
  const Matrix& target = args.matrices.find(&Matrix::first_strip, strip);
  const uint64_t begin = (strip - target.first_strip) * kWarpSize * N;
  const Marks marks(args, target, begin, begin + kWarpSize * N);
  const uint64_t column = begin + threadIdx.x % kWarpSize * N;
  if (column >= target.width) return;

  const int64_t block_row = int64_t{blockIdx.x / uint32_t(args.num_strips)} * rows_per_block;
  const int64_t first_row = block_row + threadIdx.x / kWarpSize;
  const int64_t last_row = min(block_row + rows_per_block, args.num_rows) - 1;
  T* const output = static_cast<T*>(target.data) + column;
  const int64_t stride = target.stride;
  const auto store = [&](int64_t row, const Packet& packet) {
    if (row <= last_row) *reinterpret_cast<Packet*>(output + row * stride) = packet;
  };

  Band band, other;
  uint32_t j = 0;
  if (marks.next(j, column, column + N, band) && !marks.next(j, column, column + N, other)) {
    const Share<T, N> share(args, band, column);
    for (int64_t row = first_row; row <= last_row; row += kCopiesInFlight * kWarps) {
      Packet packets[kCopiesInFlight];
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) {
        packets[i] = share.of_row(min(row + i * kWarps, last_row));
      }
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) store(row + i * kWarps, packets[i]);
    }
    return;
  }

  for (int64_t row = first_row; row <= last_row; row += kSumsInFlight * kWarps) {
    Packet sums[kSumsInFlight] = {};
    uint32_t filled = 0;
    for (j = 0; marks.next(j, column, column + N, band);) {
      const Share<T, N> share(args, band, column);
      Packet terms[kSumsInFlight];
#pragma unroll
      for (int i = 0; i < kSumsInFlight; ++i) {
        terms[i] = share.of_row(min(row + i * kWarps, last_row));
      }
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
