// The pooled lookup: output[b, columns of t] = the sum or mean of the rows that bag (t, b) names.
//
// A block owns consecutive bags of one feature, so its ids are consecutive too. It first locates
// their rows, one id per thread, into shared memory: ids are read coalesced and checked once, and
// no row has to wait for its id. Then a thread owns up to 16 bytes of columns of one bag. A row of
// 128 floats takes a warp, and eight rows of 16 floats share one; a width of 20 packs as tightly.
// Much wider rows are cut into parts, which go to different blocks.
//
// Speed is a matter of bytes in flight. A bag that would keep its threads busy long after the rest
// of the block has finished is given to whole warps instead. Results do not depend on any of these
// choices, and repeat bit for bit.

#include "common/divisor.cuh"
#include "embedding/add.cuh"
#include "embedding/columns.cuh"
#include "embedding/output.cuh"

namespace serrate::embedding {

struct Bags {
  Indices offsets;  // feature-major
  int64_t batch_size;
  Divisor blocks_per_part;
  uint32_t bags_per_block;  // at most kMaxBagsPerBlock
  uint32_t parts_shift;     // the logarithm of the number of parts of a row
  bool are_few;
  bool take_mean;
};

struct PooledArgs {
  Tables tables;
  Bags bags;
  FeatureColumns columns;
  Output output;
};

static_assert(sizeof(PooledArgs) == 336);

namespace {

// Chosen on an H100, over widths from 4 to 1024 and bags of 0 to 1000 ids.
constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxBagsPerBlock = 256;
constexpr int kMaxStagedRows = 1024;
constexpr int kNeverLong = 16;

// Registers buy either many threads, or many rows in flight in each.
template <int RowsInFlight, int BlocksPerSm>
struct Tuning {
  static constexpr int kRowsInFlight = RowsInFlight, kBlocksPerSm = BlocksPerSm;
};

// A block's share of the work. It lives in shared memory, and is worked out once: integer
// instructions are what short bags run out of, so no warp repeats another's set-up.
template <class Table>
struct Share {
  using Row = typename Table::Row;
  using Sum = SumOf<Table>;

  // A bag's place in `rows`.
  struct alignas(4) Span {
    static constexpr int16_t kNotStaged = -1, kLong = -2;
    int16_t first;
    int16_t length;
  };

  Table table;
  int64_t first_sample;
  uint32_t num_bags;
  Columns columns;        // of the output
  uint32_t first_column;  // of the table
  uint32_t alignment;
  uint32_t num_long_bags;
  uint32_t next_task;
  int64_t offsets[kMaxBagsPerBlock + 1];  // clamped to the ids
  Span spans[kMaxBagsPerBlock];
  uint8_t long_bags[kMaxBagsPerBlock];
  union {
    Row rows[kMaxStagedRows];  // of the ids from offsets[0] on, unless a bag is long
    WarpAdder<Table> adders[kWarps];
  };

  __device__ int64_t length_of(uint32_t bag) const { return offsets[bag + 1] - offsets[bag]; }

  // One thread calls this.
  __device__ void describe(const PooledArgs& args, uint32_t feature, uint32_t part) {
    constexpr uint32_t kGrain = kWarpSize * Row::kMaxWidth;
    const Columns all = args.columns.of(feature);
    const uint32_t part_width = (((all.count - 1) / kGrain >> args.bags.parts_shift) + 1) * kGrain;
    const Table found = Table::of(args.tables, feature, all.count);
    const uint32_t first = min(uint64_t{part} * part_width, uint64_t{all.count});
    table = found;
    columns = {all.first + first, min(all.count - first, part_width), all.is_as_stated};
    first_column = first;
    alignment =
        found.alignment(args.tables) | (all.first | args.output.width) % Output::kStoreWidth;
    num_long_bags = next_task = 0;
  }

  // The whole block calls this. A bag is long if it has over twice a thread's fair share of rows.
  __device__ void stage(const Tables& tables, uint32_t num_pieces) {
    const int64_t first_id = offsets[0], num_ids = max(offsets[num_bags] - first_id, int64_t{0});
    const int num_rows = min(num_ids, int64_t{kMaxStagedRows});
    const float fair_share = static_cast<float>(num_ids) * num_pieces / kThreads;
#pragma unroll 1
    for (int bag = threadIdx.x; bag < num_bags; bag += kThreads) {
      const int64_t start = offsets[bag] - first_id, end = offsets[bag + 1] - first_id;
      Span span = {Span::kNotStaged, static_cast<int16_t>(end - start)};
      if (0 <= start && start <= end && end <= num_rows) span.first = start;
      if (end - start > kNeverLong + 2 * fair_share) {
        span.first = Span::kLong;
        long_bags[atomicAdd(&num_long_bags, 1)] = bag;
      }
      spans[bag] = span;
    }
    __syncthreads();
    if (num_long_bags > 0) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < num_rows; i += kThreads) {
      rows[i] = table.locate(tables, table.fetch(tables, first_id + i));
    }
    __syncthreads();
  }

  template <int N>
  __device__ void store(const PooledArgs& args, uint32_t bag, uint32_t column,
                        Vector<Sum, N> sums) const {
    if (args.bags.take_mean) {
      const Sum reciprocal = 1 / static_cast<Sum>(max(length_of(bag), int64_t{1}));
#pragma unroll
      for (Sum& sum : sums.at) sum *= reciprocal;
    }
    args.output.store(first_sample + bag, columns.first + column, sums);
  }
};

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

template <int N, int RowsInFlight, class Table>
__device__ void pool_short_bags(const PooledArgs& args, const Share<Table>& share) {
  using Row = typename Table::Row;
  const bool are_rows_staged = share.num_long_bags == 0;
  for_each_piece(share.num_bags, share.columns.count / N, [&](uint32_t bag, uint32_t piece) {
    const auto span = share.spans[bag];
    const uint32_t column = share.first_column + piece * N;
    Vector<SumOf<Table>, N> sums;
    if (span.first >= 0 && are_rows_staged) {
      sums = add_as_thread<Table, RowsInFlight, N>(
          column, int{span.length}, [&](int i) { return share.rows[span.first + i]; },
          [](const Row& row) { return row; });
    } else {
      if (span.first == span.kLong) return;
      const int64_t start = share.offsets[bag];
      sums = add_as_thread<Table, RowsInFlight, N>(
          column, share.length_of(bag),
          [&](int64_t i) { return share.table.fetch(args.tables, start + i); },
          [&](const typename Table::Entry& entry) {
            return share.table.locate(args.tables, entry);
          });
    }
    share.store(args, bag, piece * N, sums);
  });
}

// A task is a slice of the columns of one bag: as wide as may be, but so that all warps get one.
template <int N, class Table>
__device__ void pool_long_bags(const PooledArgs& args, Share<Table>& share) {
  constexpr uint32_t kMaxLanes = WarpAdder<Table>::kMaxLanesPerRow;
  const uint32_t lane = threadIdx.x % kWarpSize, width = share.columns.count;
  const uint32_t warps_per_bag = max(kWarps / share.num_long_bags, 1u);
  const uint32_t wanted = min((width / N - 1) / warps_per_bag + 1, kMaxLanes);
  const uint32_t lanes_per_row = 1 << (32 - __clz(wanted - 1));
  const uint32_t slice_width = lanes_per_row * N, num_slices = (width - 1) / slice_width + 1;

  for (;;) {
    const uint32_t task = __shfl_sync(kWholeWarp, lane ? 0 : atomicAdd(&share.next_task, 1), 0);
    if (task / num_slices >= share.num_long_bags) return;
    const uint32_t bag = share.long_bags[task / num_slices];
    const uint32_t first = task % num_slices * slice_width, count = min(width - first, slice_width);
    const auto sum = share.adders[threadIdx.x / kWarpSize].template add<N>(
        args.tables, share.table, share.offsets[bag], share.offsets[bag + 1],
        share.first_column + first, count, lanes_per_row);
    if (lane < count) share.template store<1>(args, bag, first + lane, {sum});
  }
}

template <class Table, class Tuning>
__global__ __launch_bounds__(kThreads, Tuning::kBlocksPerSm) void pooled_kernel(
    const __grid_constant__ PooledArgs args) {
  __shared__ Share<Table> share;
  const Bags& bags = args.bags;

  const Division<uint32_t> block = bags.blocks_per_part.divide_narrow(blockIdx.x);
  const uint32_t feature = block.quotient >> bags.parts_shift;
  const int64_t first_sample = uint64_t{block.remainder} * bags.bags_per_block;
  const uint32_t num_bags = min(bags.batch_size - first_sample, int64_t{bags.bags_per_block});
  if (threadIdx.x == kThreads - 1) {
    share.first_sample = first_sample, share.num_bags = num_bags;
    share.describe(args, feature, block.quotient - (feature << bags.parts_shift));
  }
#pragma unroll 1
  for (uint32_t bag = threadIdx.x; bag <= num_bags; bag += kThreads) {
    const int64_t offset = bags.offsets[feature * bags.batch_size + first_sample + bag];
    share.offsets[bag] = clamp(offset, args.tables.ids.size);
  }
  __syncthreads();

  const Columns columns = share.columns;
  if (columns.count == 0) return;
  if (!columns.is_as_stated) {
    // The host cannot see that D_offsets and total_D disagree, so the result must show it.
    return for_each_piece(num_bags, columns.count, [&](uint32_t bag, uint32_t column) {
      args.output.store(first_sample + bag, columns.first + column, Vector<SumOf<Table>, 1>{NAN});
    });
  }
  constexpr int kMaxWidth = Table::Row::kMaxWidth, kWarpWidth = WarpAdder<Table>::kMaxWidth;
  share.stage(args.tables, columns.count >> (__ffs(share.alignment | kMaxWidth) - 1));
  with_width<kMaxWidth>(share.alignment, [&](auto width) {
    pool_short_bags<width, Tuning::kRowsInFlight>(args, share);
  });
  if (share.num_long_bags == 0) return;
  if (share.alignment % kWarpWidth == 0) {
    pool_long_bags<kWarpWidth>(args, share);
  } else {
    pool_long_bags<1>(args, share);
  }
}

template <class Row>
auto kernel_for(const PooledArgs& args) {
  // Only the usual formats are worth more than one instance.
  if constexpr (sizeof(Row) > sizeof(void*) || sizeof(typename Row::Sum) > sizeof(float)) {
    return pooled_kernel<GeneralTable<Row>, Tuning<4, 6>>;
  } else if (args.tables.sample_weights || args.tables.cache.data) {
    return args.bags.are_few ? pooled_kernel<GeneralTable<Row>, Tuning<12, 4>>
                             : pooled_kernel<GeneralTable<Row>, Tuning<4, 8>>;
  } else {
    return args.bags.are_few ? pooled_kernel<PlainTable<Row>, Tuning<16, 4>>
                             : pooled_kernel<PlainTable<Row>, Tuning<4, 10>>;
  }
}

}  // namespace

extern "C" cudaError_t serrate_pooled_lookup(const PooledArgs& args, cudaStream_t stream) {
  if (args.bags.bags_per_block > kMaxBagsPerBlock) return cudaErrorInvalidValue;
  const int64_t num_parts = args.tables.weights_offsets.size << args.bags.parts_shift;
  const Grid grid = {static_cast<int64_t>(num_parts * args.bags.blocks_per_part.value), kThreads};
  return with_row(args.tables, [&](auto row) {
    return launch(kernel_for<decltype(row)>(args), grid, stream, args);
  });
}

}  // namespace serrate::embedding
