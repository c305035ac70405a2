// Converts rows of floats to rows of codes, and back, with any codec of `codecs.cuh`.
//
// A thread converts *quads* of four columns, and has several in flight. To encode, a team of up to
// 32 lanes owns a row, whose extremes it must know first. It reads a second time only the quads
// that its registers do not hold. Memory limits the speed, and instructions come close.

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "embedding/quantize/codecs.cuh"
#include "embedding/tables/output.cuh"
#include "embedding/tables/readers.cuh"

namespace serrate::embedding {

constexpr int kQuadsInFlight = 4;
// A lane holds this many of a row, over which the work on the row's scale is spread.
constexpr int kQuadsHeld = 8;  // [rust]

struct CodecArgs {      // [rust]
  OutputMatrix floats;  // Both matrices are contiguous. This one's `width` is not used.
  const uint8_t* bytes;
  int64_t num_rows;
  int64_t dim;
  Divisor quads_per_row;
  int64_t row_bytes;
  int64_t codes_start;  // These three count the bytes of a row.
  int64_t codes_size;
  int64_t trailer_start;
  uint32_t team_shift;  // A team has 2^team_shift lanes.
  bool is_in_quads;     // Every quad is whole, and both matrices are aligned.
  CodecSettings codec;
};

namespace {

constexpr int kThreads = 256;

using Quad = Vector<float, 4>;

template <class Codec, bool IsInQuads>
__device__ void store_codes(uint8_t* target, uint32_t bits) {
  constexpr int kBytes = Codec::kBits / 2;
  using Part = Word<IsInQuads && Codec::kHasAlignedRows ? kBytes : 1>;
#pragma unroll
  for (int i = 0; i < kBytes; i += sizeof(Part))
    *reinterpret_cast<Part*>(target + i) = bits >> 8 * i;
}

// Up to `count` consecutive floats, which may be none, and the place of their codes.
template <class Scalar>
struct Run {
  const Scalar* floats;
  uint8_t* codes;
  int count;
  int codes_size;

  // Takes the quads from `quad` on. No thread looks further than a block's tile.
  template <class Codec>
  __device__ static Run of(const CodecArgs& args, int64_t row, uint8_t* bytes, int64_t quad) {
    constexpr int64_t kFar = 4 * kQuadsInFlight * kThreads;
    const int64_t column = 4 * quad, byte = quad * Codec::kBits / 2;
    return {static_cast<const Scalar*>(args.floats.data) + row * args.dim + column, bytes + byte,
            row < args.num_rows ? int(min(args.dim - column, kFar)) : 0,
            int(min(args.codes_size - byte, kFar))};
  }

  // The columns past the end are NaN, which no extreme sees.
  template <bool IsInQuads>
  __device__ Quad load(int quad) const {
    Quad values = {NAN, NAN, NAN, NAN};
    if constexpr (IsInQuads) {
      // All ones are NaN in every type.
      Word<4 * sizeof(Scalar)> bits;
      memset(&bits, 0xff, sizeof(bits));
      if (4 * quad < count) bits = __ldg(reinterpret_cast<const decltype(bits)*>(floats) + quad);
      values = FloatRow<Scalar>::template decode<4>(bits);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (4 * quad + i < count) values.at[i] = serrate::load<Scalar>(floats + 4 * quad + i);
      }
    }
    return values;
  }

  // The columns past the end get the code zero, if there is room for it.
  template <bool IsInQuads, class Codec>
  __device__ void encode(const Codec& codec, typename Codec::Scale scale, const Quad& values,
                         int quad) const {
    constexpr int kBytes = Codec::kBits / 2;
    const int rest = count - 4 * quad;
    if (rest <= 0) return;
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits += codec.encode(values.at[i], scale) << i * Codec::kBits;
    uint8_t* target = codes + quad * kBytes;
    if (IsInQuads || rest >= 4) return store_codes<Codec, IsInQuads>(target, bits);
    bits &= (1 << rest * Codec::kBits) - 1;
    for (int i = 0; i < codes_size - quad * kBytes; ++i) target[i] = bits >> 8 * i;
  }
};

template <class Scalar, class Codec, bool IsInQuads>
__device__ void encode_row(const CodecArgs& args, const Codec& codec, int64_t row, uint8_t* bytes) {
  const uint32_t team_size = 1 << args.team_shift, lane = threadIdx.x & (team_size - 1);
  Quad held[kQuadsHeld];
  Run<Scalar> run;
  const auto load_from = [&](int64_t first) {
    run = Run<Scalar>::template of<Codec>(args, row, bytes, first + lane);
#pragma unroll
    for (int i = 0; i < kQuadsHeld; ++i) held[i] = run.template load<IsInQuads>(i * team_size);
  };

  // The extremes are found from the row's end, so that its first quads stay in the registers.
  float low = INFINITY, high = -INFINITY;
  const int64_t step = kQuadsHeld * team_size, num_quads = args.quads_per_row.value;
#pragma unroll 1
  for (int64_t first = (num_quads - 1) & -step; first >= 0; first -= step) {
    load_from(first);
#pragma unroll
    for (int i = 0; i < 4 * kQuadsHeld; ++i) Codec::widen(low, high, held[i / 4].at[i % 4]);
  }
#pragma unroll 1
  for (uint32_t distance = team_size / 2; distance > 0; distance /= 2) {
    if (Codec::kHasBias) low = fminf(low, __shfl_xor_sync(kWholeWarp, low, distance));
    high = fmaxf(high, __shfl_xor_sync(kWholeWarp, high, distance));
  }
  if (row >= args.num_rows) return;

  const auto scale = codec.fit(low, high);
  if (lane == 0) codec.write(scale, bytes + args.codes_size);
#pragma unroll 1
  for (int64_t first = step;; first += step) {
#pragma unroll
    for (int i = 0; i < kQuadsHeld; ++i) {
      run.template encode<IsInQuads>(codec, scale, held[i], i * team_size);
    }
    if (first >= num_quads) return;
    load_from(first);
  }
}

// A small team would store a few bytes of each sector at a time. So the rows of small teams meet
// in shared memory, and leave it together.
template <class Scalar, class Codec, bool IsInQuads>
__global__ __launch_bounds__(kThreads) void encode_rows_kernel(
    const __grid_constant__ CodecArgs args, const Codec codec) {
  __shared__ uint4 staged[kThreads * (4 * kQuadsHeld + kMaxTrailerBytes) / sizeof(uint4)];
  const uint32_t rows_per_block = kThreads >> args.team_shift, own = threadIdx.x >> args.team_shift;
  const int64_t first_row = int64_t{blockIdx.x} * rows_per_block;
  uint8_t* bytes = const_cast<uint8_t*>(args.bytes) + first_row * args.row_bytes;
  uint8_t* shared = reinterpret_cast<uint8_t*>(staged);
  const bool is_staged = 1 << args.team_shift < kWarpSize;
  encode_row<Scalar, Codec, IsInQuads>(args, codec, first_row + own,
                                       (is_staged ? shared : bytes) + own * args.row_bytes);
  if (!is_staged) return;
  __syncthreads();
  // A block then has a multiple of 16 rows, so its bytes are aligned.
  const uint32_t size = min(args.num_rows - first_row, int64_t{rows_per_block}) * args.row_bytes;
  for (uint32_t i = threadIdx.x; i < size / sizeof(uint4); i += kThreads) {
    reinterpret_cast<uint4*>(bytes)[i] = staged[i];
  }
  if (const uint32_t i = size - size % sizeof(uint4) + threadIdx.x; i < size) bytes[i] = shared[i];
}

__device__ int64_t quad_of_thread(int i) {
  return (int64_t{blockIdx.x} * kQuadsInFlight + i) * kThreads + threadIdx.x;
}

// Serves a codec without a trailer, which has a single row.
template <class Scalar, class Codec, bool IsInQuads>
__global__ __launch_bounds__(kThreads) void encode_flat_kernel(
    const __grid_constant__ CodecArgs args, const Codec codec) {
  uint8_t* bytes = const_cast<uint8_t*>(args.bytes);
  const auto run = Run<Scalar>::template of<Codec>(args, 0, bytes, quad_of_thread(0));
  Quad held[kQuadsInFlight];
#pragma unroll
  for (int i = 0; i < kQuadsInFlight; ++i) held[i] = run.template load<IsInQuads>(i * kThreads);
#pragma unroll
  for (int i = 0; i < kQuadsInFlight; ++i) {
    run.template encode<IsInQuads>(codec, {}, held[i], i * kThreads);
  }
}

template <class Codec, bool IsInQuads>
__global__ __launch_bounds__(kThreads) void decode_kernel(const __grid_constant__ CodecArgs args,
                                                          const Codec codec) {
  constexpr int kBytes = Codec::kBits / 2;
  uint32_t codes[kQuadsInFlight] = {}, trailers[kQuadsInFlight] = {}, counts[kQuadsInFlight] = {};
  int64_t elements[kQuadsInFlight];
#pragma unroll
  for (int i = 0; i < kQuadsInFlight; ++i) {
    const auto [row, quad] = args.quads_per_row.divide(quad_of_thread(i));
    if (row >= args.num_rows) continue;
    const uint8_t* bytes = args.bytes + row * args.row_bytes;
    const uint8_t* first = bytes + args.codes_start + quad * kBytes;
    elements[i] = IsInQuads ? 4 * quad_of_thread(i) : row * args.dim + 4 * quad;
    counts[i] = IsInQuads ? 4 : min(args.dim - 4 * quad, uint64_t{4});
    trailers[i] = codec.load_trailer(bytes + args.trailer_start);
    if (IsInQuads && Codec::kHasAlignedRows) {
      codes[i] = load<Word<kBytes>>(first);
    } else {
#pragma unroll
      for (int j = 0; j < kBytes; ++j) {
        codes[i] |= load_or_zeros<uint8_t>(8 * j < counts[i] * Codec::kBits, first + j) << 8 * j;
      }
    }
  }
  finish_issuing_loads();
#pragma unroll
  for (int i = 0; i < kQuadsInFlight; ++i) {
    const auto scale = codec.read(trailers[i]);
    Quad values;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values.at[j] = codec.decode(codes[i] >> j * Codec::kBits & ((1 << Codec::kBits) - 1), scale);
    }
    if constexpr (IsInQuads) {
      if (counts[i] > 0) args.floats.store(elements[i], values);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j < counts[i]) args.floats.store<1>(elements[i] + j, Vector<float, 1>{values.at[j]});
      }
    }
  }
}

Grid grid_of_quads(const CodecArgs& args) {
  return {ceil_div(args.num_rows * args.quads_per_row.value, kQuadsInFlight * kThreads), kThreads};
}

template <class Scalar, bool IsInQuads, class Codec>
cudaError_t launch_encoder(const CodecArgs& args, Codec codec, cudaStream_t stream) {
  if constexpr (std::is_same_v<Codec, Hfp8Codec>) {
    const Grid grid = grid_of_quads(args);
    return launch(encode_flat_kernel<Scalar, Codec, IsInQuads>, grid, stream, args, codec);
  } else {
    const Grid grid = Grid::of_threads(args.num_rows << args.team_shift, kThreads);
    return launch(encode_rows_kernel<Scalar, Codec, IsInQuads>, grid, stream, args, codec);
  }
}

}  // namespace

extern "C" cudaError_t serrate_encode_rows(const CodecArgs& args, cudaStream_t stream) {
  return with_float(args.floats.format, [&](auto scalar) {
    return with_codec(args.codec, [&](auto codec) {
      return args.is_in_quads ? launch_encoder<decltype(scalar), true>(args, codec, stream)
                              : launch_encoder<decltype(scalar), false>(args, codec, stream);
    });
  });
}

extern "C" cudaError_t serrate_decode_rows(const CodecArgs& args, cudaStream_t stream) {
  return with_codec(args.codec, [&](auto codec) {
    using Codec = decltype(codec);
    const auto kernel = args.is_in_quads ? decode_kernel<Codec, true> : decode_kernel<Codec, false>;
    return launch(kernel, grid_of_quads(args), stream, args, codec);
  });
}

}  // namespace serrate::embedding
