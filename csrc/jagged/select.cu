// Measures the selected segments before a gather copies them, and computes that copy's gradient.
//
// The gradient adds up, for each row of `values`, the rows of the output that were copies of it.
// The selections are sorted by segment first, so one thread adds each sum in the order of
// `indices`, with no atomics, and the bits repeat. Memory limits the speed, until a few rows are
// selected thousands of times and their threads are all that is left running.

#include "common/number.cuh"
#include "jagged/by_position.cuh"
#include "jagged/matrix.cuh"

namespace serrate::jagged {

struct MeasureArgs {  // [rust]
  Indices lengths;
  Indices indices;
  void* selected_lengths;  // `lengths[indices]` in their dtype, or 0 for an index out of range.
  int64_t* source_counts;  // `lengths`, with 0 for a negative one.
  int64_t* output_counts;  // `selected_lengths`, with 0 for a negative one.
  uint32_t* segments;      // `indices`, with lengths.size for one out of range.
};

struct IndexAddArgs {  // [rust]
  JaggedOutput output;
  StridedMatrix grad;
  uint64_t num_grad_rows;
  // The selections are sorted by segment. These are the offsets of each segment's selections, and
  // each selection's first row in `grad`.
  const int64_t* bounds;
  const int64_t* first_rows;
  VectorType vector_type;
};

namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void measure_kernel(const MeasureArgs args) {
  const int64_t i = thread_in_grid();
  if (i < args.lengths.size) args.source_counts[i] = max(args.lengths[i], int64_t{0});
  if (i >= args.indices.size) return;
  const int64_t segment = min(static_cast<uint64_t>(args.indices[i]), uint64_t(args.lengths.size));
  const int64_t length = segment < args.lengths.size ? args.lengths[segment] : 0;
  if (args.lengths.is_int64) {
    static_cast<int64_t*>(args.selected_lengths)[i] = length;
  } else {
    static_cast<int32_t*>(args.selected_lengths)[i] = length;
  }
  args.output_counts[i] = max(length, int64_t{0});
  args.segments[i] = segment;
}

template <class T, int N>
struct SumOfCopies {
  using Unit = Vector<T, N>;
  using Memo = NoMemo;
  static constexpr int kUnitsPerThread = 4;
  static constexpr int kCopiesInFlight = 4;

  // Most rows are selected once, so the first copy is looked up ahead of time. A Row also serves
  // as the run that begins with it.
  struct Row {
    uint64_t first_copy;
    uint64_t position;
    int64_t others_begin;
    int64_t others_end;

    __device__ Row operator[](uint32_t row) const {
      return {first_copy + row, position + row, others_begin, others_end};
    }
  };

  IndexAddArgs args;

  __device__ Row describe(int64_t segment, uint64_t position) const {
    if (!is_real(segment, args.output.offsets)) return {args.num_grad_rows};
    const int64_t begin = args.bounds[segment], end = args.bounds[segment + 1];
    return {begin < end ? args.first_rows[begin] + position : args.num_grad_rows, position,
            begin + 1, end};
  }

  __device__ Unit start(const Row& row, uint32_t column) const {
    return grad_at(row.first_copy, column);
  }

  __device__ Unit finish(const Unit& first, const Row& row, uint32_t column, Memo) const {
    Sums<T, N> sums;
    sums.add(first);
    for (int64_t next = row.others_begin; next < row.others_end; next += kCopiesInFlight) {
      Unit copies[kCopiesInFlight];
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) {
        const bool exists = next + i < row.others_end;
        copies[i] =
            grad_at(exists ? args.first_rows[next + i] + row.position : args.num_grad_rows, column);
      }
#pragma unroll
      for (int i = 0; i < kCopiesInFlight; ++i) sums.add(copies[i]);
    }
    return sums.rounded();
  }

  __device__ Unit grad_at(uint64_t row, uint32_t column) const {
    return load_or_zeros<Unit>(row < args.num_grad_rows, args.grad.at(row, column));
  }
};

}  // namespace

extern "C" cudaError_t serrate_measure_selection(const MeasureArgs& args, cudaStream_t stream) {
  const int64_t num_threads = std::max(args.lengths.size, args.indices.size);
  return launch(measure_kernel, Grid::of_threads(num_threads, kThreads), stream, args);
}

extern "C" cudaError_t serrate_index_add(const IndexAddArgs& args, cudaStream_t stream) {
  return with_vector(args.vector_type, [&](auto element, auto width) {
    return launch_by_position(args.output, SumOfCopies<decltype(element), width>{args}, stream);
  });
}

}  // namespace serrate::jagged
