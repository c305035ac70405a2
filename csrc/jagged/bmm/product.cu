// A matrix product for each segment, in one of two forms:
//
//   jagged by dense    output[rows of b] = left[rows of b] right[b]
//   jagged by jagged   output[b] = transposed(left[rows of b]) right[rows of b]
//
// A block owns a square tile of the output, for one slot of `bounds.cuh`. In the first form a chunk
// is as tall as a tile. In the second, chunks cut the sum of a long segment, and a second launch
// adds their partial sums in order. A block copies panels into shared memory several steps ahead of
// multiplying them. The L2 cache limits the speed of large tiles, and memory that of small ones.

#include "common/divisor.cuh"
#include "jagged/bmm/bounds.cuh"
#include "jagged/bmm/multipliers.cuh"

namespace serrate::jagged {

constexpr int kSmallTile = 64;   // [rust]
constexpr int kLargeTile = 128;  // [rust]

// [rust]
enum class ProductForm : uint8_t { kDense, kTransposedDense, kJagged };

struct ProductArgs {  // [rust]
  Bounds bounds;
  Lines left;
  Lines right;
  char* output;
  int64_t left_width;
  int64_t output_width;
  int64_t num_slots;
  Divisor tiles_across;
  Divisor tiles_per_slot;
  void* partial_sums;  // If segments are cut, each chunk of the rows has room for two slots' tiles.
  // These many bytes divide the address and the length of every line.
  uint32_t input_alignment;
  uint32_t output_alignment;
  Number dtype;
  ProductForm form;
  bool has_large_tiles;  // This needs 16-bit floats and sm_80.
  bool uses_tf32;
  bool adds_partial_sums;
  bool only_mends;  // Another kernel has multiplied all the rows up to each segment's end.
};

namespace {

template <class T, ProductForm Form, int Size, bool UsesTensorCores>
struct Product {
  using Element = T;
  static constexpr bool kIsByJagged = Form == ProductForm::kJagged;
  static constexpr int kSize = Size, kStages = Size == kLargeTile ? 4 : 3;
  static constexpr int kBlocksPerSm = Size == kLargeTile || sizeof(T) == 8 ? 2 : 5;

  using Left = Panel<T, Size, !kIsByJagged>;
  using Right = Panel<T, Size, Form == ProductForm::kTransposedDense>;
  using Multiplier =
      std::conditional_t<UsesTensorCores && kIsAmpereOrLater,
                         TensorMultiplier<T, Left, Right, Size == kLargeTile ? 64 : 16>,
                         ScalarMultiplier<T, Left, Right>>;

  union Shared {
    struct {
      Left left;
      Right right;
    } stages[kStages];
    T results[Size][Size + 8];
  };
};

// What one block computes.
struct Task {
  const char* left;
  const char* right;
  char* output;
  int64_t depth;
  int num_rows;  // These are written, and those from `num_live_rows` on are zeros.
  int num_live_rows;
  int num_columns;
  int64_t first_row;   // The chunk begins here.
  int64_t num_chunks;  // The sum is cut into this many.
  bool is_first_chunk;
};

template <class P>
__device__ Task task_of(const ProductArgs& args, uint32_t slot, uint32_t tile) {
  using T = typename P::Element;
  const Bounds& bounds = args.bounds;
  const bool is_cut = !P::kIsByJagged || (args.partial_sums && !args.adds_partial_sums);
  const int64_t segment = is_cut ? find_as_warp(slot, bounds.first_slots) : slot;
  if (!is_real(segment, bounds.rows)) return {};
  const int64_t skipped =
      is_cut ? (slot - bounds.first_slots[segment]) << bounds.log2_chunk_rows : 0;
  const int64_t row = bounds.rows[segment] + skipped, length = bounds.length_of(segment);
  const auto [down, across] = args.tiles_across.divide_narrow(tile);
  const int64_t column = int64_t{across} * P::kSize;
  const auto in_tile = [](int64_t count) { return int(clamp(count, P::kSize)); };
  const auto output_at = [&](int64_t row) {
    return args.output + (row * args.output_width + column) * sizeof(T);
  };

  Task task = {};
  task.num_columns = in_tile(args.output_width - column);
  if constexpr (P::kIsByJagged) {
    if (segment == 0 || segment == bounds.rows.size - 2 || (skipped > 0 && skipped >= length)) {
      return {};
    }
    const bool is_whole = length == bounds.rows[segment + 1] - (segment == 1 ? 0 : row);
    if (args.only_mends && is_whole && length > 0) return {};
    const int64_t top = int64_t{down} * P::kSize, chunk_rows = int64_t{1} << bounds.log2_chunk_rows;
    task.left = P::Left::address_in(args.left, top, row);
    task.right = P::Right::address_in(args.right, column, row);
    task.output = output_at((segment - 1) * args.left_width + top);
    task.depth = min(length - skipped, chunk_rows);
    task.num_rows = task.num_live_rows = in_tile(args.left_width - top);
    task.first_row = row, task.is_first_chunk = skipped == 0;
    task.num_chunks = (length + chunk_rows - 1) >> bounds.log2_chunk_rows;
  } else {
    task.left = P::Left::address_in(args.left, row, 0);
    task.right =
        P::Right::address_in(args.right, column, 0) + (segment - 1) * args.right.batch_stride;
    task.output = output_at(row);
    task.num_rows = in_tile(bounds.rows[segment + 1] - row);
    task.num_live_rows = in_tile(length - skipped);
    task.depth = task.num_live_rows > 0 ? args.left_width : 0;
  }
  return task;
}

template <class P, int PieceBytes>
__device__ void multiply(const ProductArgs& args, Task task, typename P::Shared& shared,
                         typename P::Multiplier& multiplier) {
  constexpr int kInner = P::Left::kInner, kStages = P::kStages;
  const int64_t left_step = P::Left::address_in(args.left, 0, kInner) - args.left.data;
  const int64_t right_step = P::Right::address_in(args.right, 0, kInner) - args.right.data;
  const int num_steps = ceil_div(task.depth, kInner);
  int filled = 0;
#pragma unroll 1
  for (int step = 1 - kStages; step < num_steps; ++step) {
    if (step >= 0) {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
    }
    if (task.depth > 0) {
      const int depth = min(task.depth, int64_t{kInner});
      shared.stages[filled].left.template fetch<PieceBytes>(args.left, task.left,
                                                            task.num_live_rows, depth);
      shared.stages[filled].right.template fetch<PieceBytes>(args.right, task.right,
                                                             task.num_columns, depth);
      task.left += left_step, task.right += right_step, task.depth -= kInner;
    }
    __pipeline_commit();
    filled = filled + 1 == kStages ? 0 : filled + 1;
    // The stage that is to be filled next is the oldest.
    const auto& oldest = shared.stages[filled];
    if (step >= 0) multiplier.add(oldest.left, oldest.right, task.num_live_rows);
  }
  __syncthreads();
}

// The tile passes through shared memory, so that whole sectors are written.
template <class P>
__device__ void store(const ProductArgs& args, const Task& task, typename P::Shared& shared,
                      const typename P::Multiplier& multiplier) {
  using T = typename P::Element;
  multiplier.visit([&](int row, int column, auto sum) { shared.results[row][column] = sum; });
  __syncthreads();
  with_width<kMaxAccessBytes / sizeof(T)>(args.output_alignment / sizeof(T), [&](auto width) {
    using Piece = Word<decltype(width)::value * sizeof(T)>;
    const Pieces<P::kSize, P::kSize * sizeof(T), sizeof(Piece)> pieces;
    if (pieces.byte >= task.num_columns * sizeof(T)) return;
    pieces.for_each(task.output, args.output_width * sizeof(T), [&](int row, char* target) {
      const Piece piece = reinterpret_cast<Piece&>(shared.results[row][pieces.byte / sizeof(T)]);
      if (row < task.num_rows) store_streaming(target, row < task.num_live_rows ? piece : Piece{});
    });
  });
}

// Chunks begin at least a chunk apart, but for the last of one segment and the first of the next.
template <class Sum, int Count>
__device__ Sum* partial_sums_of(const ProductArgs& args, const Task& task, uint32_t tile,
                                int64_t chunk, const Sum (&)[Count]) {
  const int64_t place = 2 * ((task.first_row >> args.bounds.log2_chunk_rows) + chunk) +
                        (task.is_first_chunk && chunk == 0);
  const int thread = rotated_warp() * kWarpSize + threadIdx.x % kWarpSize;
  return static_cast<Sum*>(args.partial_sums) +
         (place * args.tiles_per_slot.value + tile) * Count * kBmmThreads + thread;
}

template <class P>
__global__ __launch_bounds__(kBmmThreads, P::kBlocksPerSm) void product_kernel(
    const __grid_constant__ ProductArgs args) {
  extern __shared__ uint4 dynamic_shared_memory[];
  auto& shared = *reinterpret_cast<typename P::Shared*>(dynamic_shared_memory);
  const auto [slot, tile] = args.tiles_per_slot.divide_narrow(blockIdx.x);
  const Task task = task_of<P>(args, slot, tile);
  if (task.num_rows == 0) return;

  typename P::Multiplier multiplier;
  if (P::kIsByJagged && args.adds_partial_sums) {
    if (task.num_chunks <= 1) return;
    for (int64_t chunk = 0; chunk < task.num_chunks; ++chunk) {
      const auto* partial = partial_sums_of(args, task, tile, chunk, multiplier.sums);
#pragma unroll
      for (auto& sum : multiplier.sums) sum += __ldg(partial), partial += kBmmThreads;
    }
  } else {
    constexpr int kSize = sizeof(typename P::Element);
    with_width<kMaxAccessBytes / kSize>(args.input_alignment / kSize, [&](auto width) {
      multiply<P, decltype(width)::value * kSize>(args, task, shared, multiplier);
    });
    if (P::kIsByJagged && task.num_chunks > 1) {
      auto* partial = partial_sums_of(args, task, tile, 0, multiplier.sums);
#pragma unroll
      for (const auto sum : multiplier.sums) *partial = sum, partial += kBmmThreads;
      return;
    }
  }
  store<P>(args, task, shared, multiplier);
}

template <class P>
cudaError_t launch_product(const ProductArgs& args, cudaStream_t stream) {
  constexpr int kBytes = sizeof(typename P::Shared);
  if constexpr (kBytes > 48 << 10) {
    cudaFuncSetAttribute(product_kernel<P>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  }
  const Grid grid = {int64_t(args.num_slots * args.tiles_per_slot.value), kBmmThreads, kBytes};
  return launch(product_kernel<P>, grid, stream, args);
}

template <ProductForm Form>
cudaError_t launch_form(const ProductArgs& args, cudaStream_t stream) {
  return with_number(args.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_integral_v<T>) {
      return cudaErrorInvalidValue;
    } else if constexpr (sizeof(T) == 2) {
      return args.has_large_tiles
                 ? launch_product<Product<T, Form, kLargeTile, true>>(args, stream)
                 : launch_product<Product<T, Form, kSmallTile, true>>(args, stream);
    } else {
      return args.uses_tf32
                 ? launch_product<Product<T, Form, kSmallTile, sizeof(T) == 4>>(args, stream)
                 : launch_product<Product<T, Form, kSmallTile, false>>(args, stream);
    }
  });
}

}  // namespace

extern "C" cudaError_t serrate_jagged_product(const ProductArgs& args, cudaStream_t stream) {
  switch (args.form) {
    case ProductForm::kDense:
      return launch_form<ProductForm::kDense>(args, stream);
    case ProductForm::kTransposedDense:
      return launch_form<ProductForm::kTransposedDense>(args, stream);
    default:
      return launch_form<ProductForm::kJagged>(args, stream);
  }
}

}  // namespace serrate::jagged
