// The pooled lookup: output[b, columns of t] = the sum or mean of the rows that bag (t, b) names.
//
// A block owns consecutive bags of one feature, so its ids are consecutive too. It first locates
// their rows, one id per thread, into shared memory: ids are read coalesced and checked once, and
// no row has to wait for its id. Then a thread owns up to 16 bytes of columns of one bag. A row of
// 128 floats takes a warp, and eight rows of 16 floats share one; no width leaves lanes idle.
//
// A thread adds its rows in bag order, in float32, so results repeat bit for bit and equal the CPU
// kernel's. Speed is a matter of bytes in flight: each thread starts several rows before it adds.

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

constexpr int kThreads = 256;
constexpr int kMinBlocks = 4;
constexpr int kMaxBagsPerBlock = 256;
constexpr int kMaxStagedRows = 1024;
constexpr int kRowsInFlight = 4;

// What a block knows about its bags.
template <class Row>
struct Staged {
  int64_t offsets[kMaxBagsPerBlock + 1];  // clamped to the ids
  Row rows[kMaxStagedRows];               // of the ids from offsets[0] on
};

template <int N, class Count, class Locate>
__device__ void add_rows(float (&sums)[N], uint32_t column, Count length, Locate locate) {
  using Row = decltype(locate(0));
  for (Count first = 0; first < length; first += kRowsInFlight) {
    Row rows[kRowsInFlight];
    typename Row::template Fragment<N> fragments[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) rows[i] = first + i < length ? locate(first + i) : Row{};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) fragments[i] = rows[i].template load<N>(column);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) fragments[i].add_to(sums);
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

template <class Rows>
__global__ __launch_bounds__(kThreads, kMinBlocks) void pooled_kernel(
    const __grid_constant__ typename Rows::Tables tables, const __grid_constant__ Bags bags,
    const __grid_constant__ PooledOutput output) {
  __shared__ Staged<typename Rows::Row> staged;

  const Division<uint32_t> block = bags.blocks_per_feature.divide_narrow(blockIdx.x);
  const int64_t feature = block.quotient;
  const int64_t first_sample = int64_t{block.remainder} * bags.bags_per_block;
  const uint32_t num_bags = min(bags.batch_size - first_sample, int64_t{bags.bags_per_block});
  const auto offset_of = [&](uint32_t bag) {
    const int64_t offset = bags.offsets[feature * bags.batch_size + first_sample + bag];
    return min(max(offset, int64_t{0}), bags.num_ids);
  };
  const int64_t first_id = offset_of(0);
  const int64_t num_staged = min(offset_of(num_bags) - first_id, int64_t{kMaxStagedRows});

  const Columns columns = output.columns_of(feature);
  if (columns.count == 0) return;
  if (!columns.is_as_stated) {
    // The host cannot see that D_offsets and total_D disagree, so the result must show it.
    return for_each_piece(num_bags, columns.count, [&](uint32_t bag, uint32_t column) {
      output.store(first_sample + bag, columns.first + column, {NAN});
    });
  }

  const Rows rows = Rows::of(tables, feature, columns.count);
  for (uint32_t i = threadIdx.x; i <= num_bags; i += kThreads) staged.offsets[i] = offset_of(i);
  for (int i = threadIdx.x; i < num_staged; i += kThreads) {
    staged.rows[i] = rows.locate(first_id + i);
  }
  __syncthreads();

  with_width<Rows::Row::kMaxWidth>(rows.alignment() | output.alignment(columns), [&](auto width) {
    constexpr int N = decltype(width)::value;
    for_each_piece(num_bags, columns.count / N, [&](uint32_t bag, uint32_t piece) {
      const int64_t start = staged.offsets[bag];
      const int64_t length = staged.offsets[bag + 1] - start;
      float sums[N] = {};
      if (start >= first_id && start + length <= first_id + num_staged) {
        const auto* bag_rows = staged.rows + static_cast<uint32_t>(start - first_id);
        add_rows(sums, piece * N, static_cast<int>(max(length, int64_t{0})),
                 [&](int i) { return bag_rows[i]; });
      } else {
        add_rows(sums, piece * N, length, [&](int64_t i) { return rows.locate(start + i); });
      }
      if (bags.take_mean && length > 1) {
        const float reciprocal = 1.0f / static_cast<float>(length);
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
    return launch(pooled_kernel<DenseRows<decltype(scalar)>>, num_blocks, kThreads, stream,
                  args.tables, args.bags, args.output);
  });
}

}  // namespace serrate::embedding
