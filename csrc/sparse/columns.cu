// Moves *bands*, which are ranges of columns, from some matrices to others. Bands that overlap in a
// target are added in their order, and a column in no band is zero. So moving the same bands in
// reverse gives the gradient.
//
// A target is split into *strips* of 32 vectors. A block owns some rows of one strip, and a lane
// one vector in each row. The bands are in the GPU's memory, so the block first finds those that
// touch its strip. What a lane learns there holds for all its rows, and memory limits the speed.

#include <algorithm>

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "common/number.cuh"
#include "sparse/inline_list.cuh"

namespace serrate::sparse {

constexpr int kMaxVectorLen = 4;  // [rust] TorchRec's widths are multiples of four.
constexpr int kBandFields = 6;    // [rust] The integers in one row of `permutes`.

struct BandMatrix {  // [rust]
  void* data;
  int64_t stride;  // The stride counts elements.
  uint64_t width;
  int64_t first_strip;  // [rust: isize] The strips of all earlier targets, or -1 for a source.
};

struct BandStart {
  uint64_t matrix;
  uint64_t column;
};

struct Band {
  BandStart source;
  BandStart target;
  uint64_t width;
};

struct BandsArgs {  // [rust]
  // If `permute` is null, these are rows of six integers: the two matrices, the two columns, the
  // width, and one that is unused. Otherwise they are the offsets of the source's bands.
  Indices offsets;
  // With one source and one target, band j of the target is band permute[j] of the source.
  Indices permute;
  Indices permuted_offsets;
  uint32_t count;  // One bit for each band must fit in shared memory.
  bool is_reversed;

  __device__ Band operator[](uint32_t j) const {
    Band band = {};
    if (!permute.data) {
      const auto field = [&](int i) -> uint64_t { return offsets[kBandFields * j + i]; };
      band = {{field(0), field(2)}, {field(1), field(3)}, field(4)};
    } else if (const uint64_t pick = permute[j]; pick < offsets.size - 1) {
      const uint64_t column = offsets[pick];
      band = {{0, column}, {0, uint64_t(permuted_offsets[j])}, offsets[pick + 1] - column};
    }
    return is_reversed ? Band{band.target, band.source, band.width} : band;
  }
};

struct MoveBandsArgs {              // [rust]
  InlineList<BandMatrix> matrices;  // The sources, followed by the targets.
  uint64_t num_sources;
  BandsArgs bands;
  int64_t num_rows;
  int64_t num_strips;
  VectorType vector;  // Every row is aligned to a vector.
};

namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMinBlocks = 3;
constexpr int kCopiesInFlight = 8;
constexpr int kSumsInFlight = 4;

// The bands that touch one lane's vector.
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

// Marks the bands that touch the strip, and returns those that touch the lane's vector. The whole
// block calls this.
template <int N>
__device__ Touching find_bands(const MoveBandsArgs& args, const BandMatrix& target,
                               uint64_t begin) {
  __shared__ Touching vectors[kWarpSize];
  if (threadIdx.x < kWarpSize) vectors[threadIdx.x] = {0, UINT32_MAX, 0};
  __syncthreads();

  const auto fits = [](const BandStart& start, uint64_t width, const BandMatrix& matrix) {
    return start.column <= matrix.width && width <= matrix.width - start.column;
  };
  const uint64_t target_index = &target - &args.matrices[args.num_sources],
                 end = begin + kWarpSize * N;
  const uint32_t lane = threadIdx.x % kWarpSize;
  for (uint32_t base = threadIdx.x - lane; base < args.bands.count; base += kThreads) {
    const Band band = base + lane < args.bands.count ? args.bands[base + lane] : Band{};
    const bool touches = band.target.matrix == target_index && overlaps(band, begin, end) &&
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
        atomicAdd(&vectors[lane].count, 1);
        atomicMin(&vectors[lane].first, base + owner);
        atomicMax(&vectors[lane].last, base + owner);
      }
    }
  }
  __syncthreads();
  return vectors[lane];
}

// The first marked band after `j` that touches these columns. There must be one.
__device__ uint32_t next_band(const BandsArgs& bands, uint32_t j, uint64_t begin, uint64_t end) {
  while (true) {
    const uint32_t bits = marks()[(j + 1) / kWarpSize] >> (j + 1) % kWarpSize;
    j += bits ? __ffs(bits) : kWarpSize - (j + 1) % kWarpSize;
    if (bits && overlaps(bands[j], begin, end)) return j;
  }
}

// The columns that one band contributes to a lane's vector.
template <class T, int N>
struct BandSlice {
  const T* first;  // The address that the vector's first column would have in the source's row 0.
  int64_t stride;
  uint32_t mask;  // A bit for each of the vector's columns that the band covers.
  bool is_one_load;

  __device__ BandSlice(const MoveBandsArgs& args, const Band& band, int64_t column) {
    const BandMatrix& source = args.matrices[band.source.matrix];
    const int64_t skipped = column - band.target.column;
    first = static_cast<const T*>(source.data) + (band.source.column + skipped);
    stride = source.stride;
    mask = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) mask |= uint32_t(uint64_t(skipped + k) < band.width) << k;
    is_one_load = mask == (1 << N) - 1 && (band.source.column + skipped) % N == 0;
  }

  // The address in the warp's i-th row from `row` on. Rows past the last one repeat it.
  __device__ const T* address(int64_t row, int i, int64_t last_row) const {
    return first + min(row + i * kWarps, last_row) * stride;
  }

  template <int Count>
  __device__ void read_whole(Vector<T, N> (&vectors)[Count], int64_t row, int64_t last_row) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) vectors[i] = load<Vector<T, N>>(address(row, i, last_row));
  }

  template <int Count>
  __device__ void read(Vector<T, N> (&vectors)[Count], int64_t row, int64_t last_row) const {
    if (is_one_load) return read_whole(vectors, row, last_row);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        vectors[i].at[k] = load_or_zeros<T>(mask >> k & 1, address(row, i, last_row) + k);
      }
    }
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads, kMinBlocks) void bands_kernel(
    const __grid_constant__ MoveBandsArgs args, const int rows_per_block) {
  using Vec = Vector<T, N>;
  const uint32_t strip = blockIdx.x % uint32_t(args.num_strips);
  const BandMatrix& target = args.matrices.find(&BandMatrix::first_strip, strip);
  const uint64_t begin = (strip - target.first_strip) * kWarpSize * N;
  const uint64_t column = begin + threadIdx.x % kWarpSize * N;
  const Touching touching = find_bands<N>(args, target, begin);
  const bool is_inside = column < target.width;

  const int64_t block_row = int64_t{blockIdx.x / uint32_t(args.num_strips)} * rows_per_block;
  const int64_t first_row = block_row + threadIdx.x / kWarpSize;
  const int64_t last_row = min(block_row + rows_per_block, args.num_rows) - 1;
  T* const output = static_cast<T*>(target.data) + column;
  const int64_t stride = target.stride;
  const auto store = [&](int64_t row, const Vec& vector) {
    if (is_inside && row <= last_row) *reinterpret_cast<Vec*>(output + row * stride) = vector;
  };

  // All lanes of a warp take the same path, or their accesses would not coalesce.
  const BandSlice<T, N> only_band(args, touching.count == 1 ? args.bands[touching.first] : Band{},
                                  column);
  if (__all_sync(kWholeWarp, only_band.is_one_load || !is_inside)) {
    if (!is_inside) return;
    for (int64_t row = first_row; row <= last_row; row += kCopiesInFlight * kWarps) {
      Vec vectors[kCopiesInFlight];
      only_band.read_whole(vectors, row, last_row);
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) store(row + i * kWarps, vectors[i]);
    }
    return;
  }

  for (int64_t row = first_row; row <= last_row; row += kSumsInFlight * kWarps) {
    Vec sums[kSumsInFlight] = {};
    uint32_t filled = 0, j = touching.first;
    for (uint32_t done = 0; __any_sync(kWholeWarp, done < touching.count); ++done) {
      if (done > 0 && done + 1 < touching.count) j = next_band(args.bands, j, column, column + N);
      __syncwarp();
      if (done >= touching.count) continue;
      const BandSlice<T, N> slice(args, args.bands[done + 1 < touching.count ? j : touching.last],
                                  column);
      Vec terms[kSumsInFlight];
      slice.read(terms, row, last_row);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (!(slice.mask >> k & 1)) continue;
#pragma unroll
        for (int i = 0; i < kSumsInFlight; ++i) {
          // The first term is copied, not added to zero, which keeps the bits of -0.0 and of NaNs.
          T& sum = sums[i].at[k];
          sum = filled >> k & 1 ? T(widen(sum) + widen(terms[i].at[k])) : terms[i].at[k];
        }
      }
      filled |= slice.mask;
    }
#pragma unroll
    for (int i = 0; i < kSumsInFlight; ++i) store(row + i * kWarps, sums[i]);
  }
}

}  // namespace

// A vector has either one element, or as many as fit 16 bytes, up to kMaxVectorLen.
extern "C" cudaError_t serrate_move_bands(const MoveBandsArgs& args, cudaStream_t stream) {
  // Marking many bands is slow, so a block then takes more rows to spread that cost.
  const int rounds = std::min<int64_t>(ceil_div(args.bands.count + 1, kThreads), 4);
  const int rows_per_block = rounds * kCopiesInFlight * kWarps;
  const Grid grid = {args.num_strips * ceil_div(args.num_rows, rows_per_block), kThreads,
                     ceil_div(args.bands.count, kWarpSize) * sizeof(uint32_t)};
  return with_number(args.vector.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kWidest = std::min<int>(kMaxAccessBytes / sizeof(T), kMaxVectorLen);
    const auto kernel = args.vector.width > 1 ? bands_kernel<T, kWidest> : bands_kernel<T, 1>;
    return launch(kernel, grid, stream, args, rows_per_block);
  });
}

}  // namespace serrate::sparse
