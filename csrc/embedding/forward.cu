// The pooled lookup: output[b, columns of t] = the sum or mean of the rows that bag (t, b) names.
//
// A block owns consecutive bags of one feature, so its ids are consecutive too. It first locates
// their rows, one id per thread, into shared memory: ids are read coalesced and checked once, and
// no row has to wait for its id. Then a thread owns up to 16 bytes of columns of one bag. A row of
// 128 floats takes a warp, and eight rows of 16 floats share one; a width of 20 packs as tightly.
//
// A thread adds its rows in bag order, in float32, so results repeat bit for bit and equal the CPU
// kernel's. Speed is a matter of bytes in flight: each thread starts several rows before it adds.
// The price of that order is that a few very long, narrow bags cannot fill the GPU.

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "embedding/output.cuh"
#include "embedding/rows.cuh"

namespace serrate::embedding {

struct Bags {
  Indices offsets;  // feature-major
  int64_t num_ids;
  int64_t batch_size;
  Divisor blocks_per_feature;
  uint32_t bags_per_block;  // at most kMaxBagsPerBlock
  bool are_long;
  bool take_mean;
};

struct DenseForwardArgs {
  DenseTables tables;
  Bags bags;
  PooledOutput output;
  Precision table_precision;
};

static_assert(sizeof(DenseForwardArgs) == 208);

namespace {

// Chosen on an H100, over widths from 4 to 1024 and bags of 1 to 500 ids.
constexpr int kThreads = 128;
constexpr int kMaxBagsPerBlock = 256;
constexpr int kMaxStagedRows = 1024;

// Registers buy either many threads, or many rows in flight in each. Long bags are few, and a
// thread needs all the rows in flight that it can get.
struct ShortBags {
  static constexpr int kRowsInFlight = 4, kBlocksPerSm = 10;
};
struct LongBags {
  static constexpr int kRowsInFlight = 16, kBlocksPerSm = 4;
};

// What a block works out once. Integer instructions are what short bags run out of, so no warp
// repeats another's set-up.
template <class Rows>
struct Staged {
  // A bag's place in `rows`.
  struct alignas(4) Span {
    int16_t first;  // or -1, if the bag is not all there
    int16_t length;
  };

  Columns columns;
  Rows table;
  int64_t offsets[kMaxBagsPerBlock + 1];  // clamped to the ids
  Span spans[kMaxBagsPerBlock];
  typename Rows::Row rows[kMaxStagedRows];  // of the ids from offsets[0] on

  // The whole block calls this, once `table` and `offsets` are there.
  __device__ void locate_rows(const typename Rows::Tables& tables, uint32_t num_bags) {
    const int64_t first_id = offsets[0];
    const int num_rows = clamp(offsets[num_bags] - first_id, kMaxStagedRows);
#pragma unroll 1
    for (int i = threadIdx.x; i < num_rows; i += kThreads) {
      rows[i] = table.locate(tables, first_id + i);
    }
#pragma unroll 1
    for (int bag = threadIdx.x; bag < num_bags; bag += kThreads) {
      const int64_t start = offsets[bag] - first_id, end = offsets[bag + 1] - first_id;
      const bool is_staged = 0 <= start && start <= end && end <= num_rows;
      spans[bag] = {static_cast<int16_t>(is_staged ? start : -1),
                    static_cast<int16_t>(end - start)};
    }
  }
};

// Adds rows `locate(0)` to `locate(length - 1)`, in that order.
template <int RowsInFlight, int N, class Count, class Locate>
__device__ void add_rows(float (&sums)[N], uint32_t column, Count length, Locate locate) {
  using Row = decltype(locate(0));
  const auto add_batch = [&](Count first, auto capacity, Count count) {
    Row rows[capacity];
    typename Row::template Fragment<N> fragments[capacity];
#pragma unroll
    for (int i = 0; i < capacity; ++i) rows[i] = i < count ? locate(first + i) : Row{};
#pragma unroll
    for (int i = 0; i < capacity; ++i) fragments[i] = rows[i].template load<N>(column);
#pragma unroll
    for (int i = 0; i < capacity; ++i) fragments[i].add_to(sums);
  };
  Count first = 0;
#pragma unroll 1
  for (; first + RowsInFlight <= length; first += RowsInFlight) {
    add_batch(first, Constant<RowsInFlight>{}, RowsInFlight);
  }
  if (first + 1 == length) {
    add_batch(first, Constant<1>{}, 1);
  } else if (first < length) {
    add_batch(first, Constant<RowsInFlight - 1>{}, length - first);
  }
}

// Deals the pieces of `num_bags` rows, `num_pieces` in each, to the block's threads in turn.
template <class Visit>
__device__ void for_each_piece(uint32_t num_bags, uint32_t num_pieces, Visit visit) {
  const uint32_t bag_step = kThreads / num_pieces, piece_step = kThreads % num_pieces;
  uint32_t bag = threadIdx.x / num_pieces, piece = threadIdx.x % num_pieces;
  while (bag < num_bags) {
    visit(bag, piece);
    bag += bag_step;
    piece += piece_step;
    if (piece >= num_pieces) piece -= num_pieces, ++bag;
  }
}

template <class Rows, class Tuning>
__global__ __launch_bounds__(kThreads, Tuning::kBlocksPerSm) void pooled_kernel(
    const __grid_constant__ typename Rows::Tables tables, const __grid_constant__ Bags bags,
    const __grid_constant__ PooledOutput output) {
  __shared__ Staged<Rows> staged;

  const Division<uint32_t> block = bags.blocks_per_feature.divide_narrow(blockIdx.x);
  const uint32_t feature = block.quotient;
  const int64_t first_sample = uint64_t{block.remainder} * bags.bags_per_block;
  const uint32_t num_bags = min(bags.batch_size - first_sample, int64_t{bags.bags_per_block});
  if (threadIdx.x == kThreads - 1) {
    staged.columns = output.columns_of(feature);
    staged.table = Rows::of(tables, feature, staged.columns.count);
  }
#pragma unroll 1
  for (uint32_t bag = threadIdx.x; bag <= num_bags; bag += kThreads) {
    const int64_t offset = bags.offsets[feature * bags.batch_size + first_sample + bag];
    staged.offsets[bag] = clamp(offset, bags.num_ids);
  }
  __syncthreads();

  const Columns columns = staged.columns;
  if (columns.count == 0) return;
  if (!columns.is_as_stated) {
    // The host cannot see that D_offsets and total_D disagree, so the result must show it.
    return for_each_piece(num_bags, columns.count, [&](uint32_t bag, uint32_t column) {
      output.store(first_sample + bag, columns.first + column, {NAN});
    });
  }
  staged.locate_rows(tables, num_bags);
  __syncthreads();

  const uint32_t alignment = staged.table.alignment() | output.alignment(columns);
  with_width<Rows::Row::kMaxWidth>(alignment, [&](auto width) {
    constexpr int N = decltype(width)::value;
    for_each_piece(num_bags, columns.count / N, [&](uint32_t bag, uint32_t piece) {
      const auto length = [&] { return staged.offsets[bag + 1] - staged.offsets[bag]; };
      float sums[N] = {};
      if (const auto span = staged.spans[bag]; span.first >= 0) {
        add_rows<Tuning::kRowsInFlight>(sums, piece * N, int{span.length},
                                        [&](int i) { return staged.rows[span.first + i]; });
      } else {
        add_rows<Tuning::kRowsInFlight>(sums, piece * N, length(), [&](int64_t i) {
          return staged.table.locate(tables, staged.offsets[bag] + i);
        });
      }
      if (bags.take_mean) {
        const float reciprocal = 1.0f / fmaxf(length(), 1.0f);
#pragma unroll
        for (float& sum : sums) sum *= reciprocal;
      }
      output.store(first_sample + bag, columns.first + piece * N, sums);
    });
  });
}

}  // namespace

extern "C" cudaError_t serrate_dense_forward(const DenseForwardArgs& args, cudaStream_t stream) {
  if (args.bags.bags_per_block > kMaxBagsPerBlock) return cudaErrorInvalidValue;
  const int64_t num_blocks = args.tables.weights_offsets.size * args.bags.blocks_per_feature.value;
  return with_scalar(args.table_precision, [&](auto scalar) {
    using Rows = DenseRows<decltype(scalar)>;
    const auto kernel =
        args.bags.are_long ? pooled_kernel<Rows, LongBags> : pooled_kernel<Rows, ShortBags>;
    return launch(kernel, {num_blocks, kThreads}, stream, args.tables, args.bags, args.output);
  });
}

}  // namespace serrate::embedding
