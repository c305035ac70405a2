// A *splice* fills each segment of a jagged output with consecutive rows of a source's segment, and
// zeros around them. Concatenating, splitting, truncating, slicing and broadcasting are all that,
// and so are the gradients of the first four. Memory limits the speed.

#include "jagged/by_position.cuh"
#include "jagged/matrix.cuh"

namespace serrate::jagged {

struct SpliceSource {  // [rust]
  StridedMatrix rows;
  int64_t num_rows;
  Indices offsets;  // Without these, each segment is one row, repeated.

  // Whatever the offsets hold, these are inside the source.
  __device__ int64_t begin_of(int64_t segment) const { return clamp(offsets[segment], num_rows); }
  __device__ int64_t length_of(int64_t segment) const {
    return max(clamp(offsets[segment + 1], num_rows) - begin_of(segment), int64_t{0});
  }
};

// Several sources take turns: segment b of part k is the *piece* `b * count + k`.
struct SpliceParts {  // [rust: Default]
  const void* sources;
  Divisor count;

  __device__ const SpliceSource& operator[](int64_t part) const {
    return static_cast<const SpliceSource*>(sources)[part];
  }
};

struct SpliceArgs {  // [rust]
  JaggedOutput output;
  SpliceSource source;  // If there are parts, all have the column stride of this one.
  SpliceParts parts;
  // The rows to pass over in each segment before the copy begins. Either list may be missing.
  Indices source_skips;
  Indices output_skips;
  int64_t max_length;
  uint32_t unit_bytes;
};

struct PiecesArgs {  // [rust]
  SpliceParts parts;
  MutableIndices joined_offsets;
  int64_t* piece_offsets;  // Each joined offset has one for each part.
};

struct CutArgs {  // [rust]
  SpliceSource source;
  Indices starts;  // Without these, each segment keeps its first or its last rows.
  int64_t max_length;
  bool keeps_last;
  MutableIndices lengths;
  MutableIndices skips;
  int64_t* has_bad_start;  // With starts, this is a zero.
};

namespace {

constexpr int kThreads = 256;

template <class Word>
struct Splice {
  using Unit = Word;
  using Row = const char*;
  using Memo = NoMemo;
  static constexpr int kUnitsPerThread = sizeof(Unit) == kMaxAccessBytes ? 4 : 8;

  struct Run {
    Row first;
    int64_t stride;
    uint32_t begin;
    uint32_t end;

    __device__ Row operator[](uint32_t row) const {
      return begin <= row && row < end ? first + row * stride : nullptr;
    }
  };

  SpliceArgs args;

  __device__ Run describe(int64_t piece, uint64_t position) const {
    if (!is_real(piece, args.output.offsets)) return {};
    if (!args.parts.sources) return run_of(args.source, piece, position);
    const auto [segment, part] = args.parts.count.divide(piece);
    const SpliceSource& source = args.parts[part];
    return is_real(segment, source.offsets) ? run_of(source, segment, position) : Run{};
  }

  __device__ Run run_of(const SpliceSource& source, int64_t segment, uint64_t position) const {
    if (source.offsets.size == 0) return {source.rows.at(segment, 0), 0, 0, UINT32_MAX};
    const auto skip = [&](const Indices& skips) {
      return skips.size > 0 ? clamp(skips[segment], INT64_MAX / 2) : 0;
    };
    const int64_t skipped = skip(args.source_skips), lead = skip(args.output_skips);
    const int64_t count = clamp(source.length_of(segment) - skipped, args.max_length);
    const uint64_t first = source.begin_of(segment) + skipped + (position - lead);
    return {source.rows.data + first * source.rows.row_stride, source.rows.row_stride,
            rows_before(lead, position), rows_before(lead + count, position)};
  }

  __device__ Unit start(Row row, uint32_t column) const {
    return load_or_zeros<Unit>(row, row + column * args.source.rows.column_stride);
  }

  __device__ static Unit finish(Unit unit, Row, uint32_t, Memo) { return unit; }
};

// Offsets are sums of lengths already, so joining them needs no scan.
__global__ __launch_bounds__(kThreads) void pieces_kernel(const PiecesArgs args) {
  const int64_t segment = thread_in_grid(), num_parts = args.parts.count.value;
  if (segment >= args.joined_offsets.size) return;
  uint64_t offset = 0;
  for (int64_t part = 0; part < num_parts; ++part) {
    offset += uint64_t(args.parts[part].offsets[segment]) - args.parts[part].offsets[0];
  }
  args.joined_offsets.set(segment, offset);
  for (int64_t part = 0; part < num_parts; ++part) {
    const Indices& offsets = args.parts[part].offsets;
    args.piece_offsets[segment * num_parts + part] = offset;
    if (is_real(segment, offsets)) offset += uint64_t(offsets[segment + 1]) - offsets[segment];
  }
}

__global__ __launch_bounds__(kThreads) void cut_kernel(const CutArgs args) {
  const int64_t segment = thread_in_grid();
  if (segment >= args.lengths.size) return;
  const int64_t length = args.source.length_of(segment);
  int64_t skip = args.keeps_last ? max(length - args.max_length, int64_t{0}) : 0;
  if (args.starts.size > 0) {
    skip = clamp(args.starts[segment], length);
    if (skip != args.starts[segment]) *args.has_bad_start = 1;
  }
  args.skips.set(segment, skip);
  args.lengths.set(segment, min(length - skip, args.max_length));
}

}  // namespace

extern "C" cudaError_t serrate_splice(const SpliceArgs& args, cudaStream_t stream) {
  return with_width<kMaxAccessBytes>(args.unit_bytes, [&](auto bytes) {
    return launch_by_position(args.output, Splice<Word<bytes>>{args}, stream);
  });
}

extern "C" cudaError_t serrate_measure_pieces(const PiecesArgs& args, cudaStream_t stream) {
  return launch(pieces_kernel, Grid::of_threads(args.joined_offsets.size, kThreads), stream, args);
}

extern "C" cudaError_t serrate_measure_cuts(const CutArgs& args, cudaStream_t stream) {
  return launch(cut_kernel, Grid::of_threads(args.lengths.size, kThreads), stream, args);
}

}  // namespace serrate::jagged
