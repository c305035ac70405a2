// The pooled lookup: output[b, columns of t] = the sum or mean of the rows that bag (t, b) names.
//
// A block owns consecutive bags of one feature, so its ids are consecutive too. It first stages
// them: it locates their rows, one id per thread, into shared memory. So ids are read coalesced and
// checked once, and no row has to wait for its id. Then a thread owns a piece, up to 16 bytes of
// columns, of one bag. A row of 128 floats takes a warp, and eight rows of 16 floats share one; a
// width of 20 packs as tightly. Much wider rows are cut into parts, which go to different blocks.
//
// Speed is a matter of bytes in flight, so no thread should wait for another's bag. If the ids are
// too many to stage at once, each warp goes its own way, a window of ids at a time. And a bag that
// would keep its threads busy long after the rest have finished gets more rows in flight: from more
// threads with narrower pieces, or from whole warps.
// Results do not depend on any of these choices, and repeat bit for bit.

#include <algorithm>

#include "common/divisor.cuh"
#include "embedding/add.cuh"
#include "embedding/bag_order.cuh"
#include "embedding/bags.cuh"
#include "embedding/columns.cuh"
#include "embedding/output.cuh"

namespace serrate::embedding {

// How many rows a thread should have in flight.
enum class Depth : uint8_t { kShallow, kMedium, kDeep, kDeepest };

struct PooledArgs {
  Tables tables;
  Bags bags;
  FeatureColumns columns;
  Output output;
  Faults faults;
  Divisor blocks_per_part;
  uint32_t parts_shift;  // the logarithm of the number of parts of a row
  uint8_t max_piece_bytes;
  Depth depth;
  bool take_mean;
};

static_assert(sizeof(PooledArgs) == 552);

namespace {

// Chosen on an H100, over widths from 4 to 1024 and bags of 0 to 1000 ids.
constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kNeverLong = 16;

// Long bags of narrow rows take as long as the longest one's chain of waits for memory. The deepest
// kernel shortens that chain: it has twice the rows in flight, in pieces of half the width, and it
// stages more ids at once. More still would leave too little of the L1 cache for popular rows.
constexpr int kDeepest = 32;

// Thread `member` of a team does its part in locating the `count` rows from `position` on.
// Returns whether its ids were all in range.
template <int RowsInFlight, class Table>
__device__ bool stage(const Tables& tables, const Table table, int64_t position, int count,
                      int member, int team_size, typename Table::Row* rows) {
  constexpr int kIdsInFlight = RowsInFlight == kDeepest ? 16 : std::min(RowsInFlight, 8);
  bool are_in_range = true;
#pragma unroll 1
  for (int first = member; first < count; first += kIdsInFlight * team_size) {
    typename Table::Entry entries[kIdsInFlight];
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      entries[i] = table.fetch(tables, position + min(first + i * team_size, count - 1));
    }
    finish_issuing_loads();
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      const int slot = first + i * team_size;
      if (slot < count) rows[slot] = table.locate(tables, entries[i]);
      are_in_range &= table.holds(entries[i].id);
    }
  }
  return are_in_range;
}

// Numbers the tasks of a block's warps. Each warp begins with its own number.
struct TaskQueue {
  uint32_t num_taken;

  __device__ static uint32_t first() { return threadIdx.x / kWarpSize; }

  __device__ uint32_t next() {
    const bool is_leader = threadIdx.x % kWarpSize == 0;
    return kWarps + __shfl_sync(kWholeWarp, is_leader ? atomicAdd(&num_taken, 1) : 0, 0);
  }
};

// A block's share of the work. It lives in shared memory, and is worked out once: integer
// instructions are what short bags run out of, so no warp repeats another's set-up.
template <class Table, int RowsInFlight>
struct Share {
  using Row = typename Table::Row;
  using Sum = SumOf<Table>;
  static constexpr bool kIsDeepest = RowsInFlight == kDeepest;
  static constexpr int kMaxWidth = kIsDeepest ? Row::kMaxWidth / 2 : Row::kMaxWidth;
  static constexpr int kStagedPerThread = kIsDeepest ? 20 : 8;
  static constexpr int kStagedRows = kThreads * kStagedPerThread;
  // A block with no longer bag is done sooner if it leaves them all to threads.
  static constexpr int64_t kAlwaysUsual = kIsDeepest ? 256 : kNeverLong;

  // Outside the usual case, the registers that narrower pieces leave free hold more rows. That
  // takes rows with no scale or format of their own, and works down to a piece of kLongWidth.
  static constexpr int kMostRowsInFlight = sizeof(Row) <= 16 && sizeof(Sum) == sizeof(float)
                                               ? std::min(4 * RowsInFlight, kDeepest)
                                               : RowsInFlight;
  static constexpr int kLongWidth = kMaxWidth * RowsInFlight / kMostRowsInFlight;
  static constexpr uint32_t kWarpsElements = kWarps * WarpAdder<Table>::kElementsPerStep;

  __device__ static constexpr int rows_in_flight(int piece_width) {
    return piece_width == kMaxWidth   ? RowsInFlight
           : piece_width > kLongWidth ? 2 * RowsInFlight
                                      : kMostRowsInFlight;
  }

  Table table;
  BagRange bags;
  Columns columns;  // of the table
  int64_t output_start;
  uint32_t output_stride;
  uint32_t alignment;
  uint32_t piece_width;
  TaskQueue long_tasks, short_tasks;
  int64_t offsets[kMaxBagsPerBlock + 1];  // clamped to the ids
  BagOrder order;
  union {
    BagRange found;  // by a search
    Row rows[kStagedRows];
    union {
      Row rows[kWarpSize * (kStagedPerThread + 1)];  // with a gap after each team's, for the banks
      WarpAdder<Table> adder;
    } of_warp[kWarps];
  };

  __device__ int64_t length_of(uint32_t bag) const { return offsets[bag + 1] - offsets[bag]; }

  // One thread calls this.
  __device__ void describe(const PooledArgs& args, const BagRange& range, uint32_t part) {
    constexpr uint32_t kGrain = kWarpSize * Row::kMaxWidth;
    bags = range;
    const Columns all = args.columns.of(bags.feature);
    const uint32_t part_width = (((all.count - 1) / kGrain >> args.parts_shift) + 1) * kGrain;
    const Table own = Table::of(args.tables, bags.feature, all.count);
    const uint32_t first = min(uint64_t{part} * part_width, uint64_t{all.count});
    table = own;
    columns = {first, min(all.count - first, part_width), all.is_as_stated};

    int64_t start = all.first;
    uint32_t stride = args.output.width;
    if (args.bags.segments.exist()) {
      start = args.bags.segments.output_start(bags.segment, all.count);
      stride = all.count;
      if (start < 0) columns.count = 0;
      if (start < 0 && args.faults.count) args.faults.report(part == 0 && bags.first_sample == 0);
    }
    output_start = start + bags.first_sample * stride + first;
    output_stride = stride;

    const uint32_t origin =
        reinterpret_cast<uintptr_t>(args.output.data) >> size_shift(args.output.format);
    alignment = own.alignment(args.tables) | (origin | start | stride) % Output::kStoreWidth;
    const int shift = size_shift(args.tables.format);
    piece_width = 1 << (__ffs(alignment | args.max_piece_bytes >> shift | kMaxWidth) - 1);
    // Half the bags keep as many threads busy if their pieces are half as wide, down to a register.
    piece_width = max(piece_width >> bags.num_halvings, min(piece_width, max(4u >> shift, 1u)));
    long_tasks.num_taken = short_tasks.num_taken = 0;
  }

  // A bag is long if it has over twice a thread's fair share of rows, unless whole warps would have
  // no more of them in flight, and narrower pieces less than four times as many.
  __device__ int64_t longest_short_bag(int64_t num_ids) const {
    const uint32_t depth = rows_in_flight(piece_width);
    if (uint64_t{columns.count} * depth >= kWarpsElements && kMostRowsInFlight < 4 * depth) {
      return INT64_MAX;
    }
    const uint32_t num_pieces = columns.count >> (__ffs(piece_width) - 1);
    // From 17 columns on, a single warp has fewer rows in flight than the deepest thread.
    const int never_long = depth == kDeepest && columns.count > 16 ? 1024 : kNeverLong;
    return never_long + max(num_ids, int64_t{0}) * num_pieces / (kThreads / 2);
  }

  // Warps load fewer elements at once than threads do, but more rows if there are few columns.
  __device__ bool gives_long_bags_to_warps() const {
    const uint64_t threads_elements =
        uint64_t{order.num_long()} * columns.count * kMostRowsInFlight;
    return piece_width <= kLongWidth || threads_elements <= kWarpsElements / 2;
  }

  template <int N>
  __device__ void store(const PooledArgs& args, uint32_t bag, uint32_t column,
                        Vector<Sum, N> sums) const {
    if (args.take_mean) {
      const Sum reciprocal = 1 / static_cast<Sum>(max(length_of(bag), int64_t{1}));
#pragma unroll
      for (Sum& sum : sums.at) sum *= reciprocal;
    }
    args.output.store(output_start + uint64_t{bag} * output_stride + column, sums);
  }
};

// Any more, and the medium kernel's eight blocks take another 32 KB from an H100's L1 cache.
static_assert(sizeof(Share<PlainTable<FloatRow<float>>, 8>) <= 11776);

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

// The usual case: all the block's ids have been staged, in order.
template <int N, int RowsInFlight, class Table>
__device__ void pool_staged_bags(const PooledArgs& args, const Share<Table, RowsInFlight>& share) {
  const uint32_t first_id = share.offsets[0];  // The low halves suffice for differences.
  for_each_piece(share.bags.count, share.columns.count / N, [&](uint32_t bag, uint32_t piece) {
    const uint32_t start = share.offsets[bag], end = share.offsets[bag + 1];
    Vector<SumOf<Table>, N> sums = {};
    add_as_thread<Table, RowsInFlight>(share.rows + (start - first_id), end - start,
                                       share.columns.first + piece * N, sums);
    share.store(args, bag, piece * N, sums);
  });
}

// Otherwise a warp splits into teams with a lane for each piece. A task is a bag for each team, or
// a slice of the columns of one if that takes several warps. A team stages its own ids. One call
// takes either the long bags or the others.
template <int N, int RowsInFlight, class Table>
__device__ void pool_in_windows(const PooledArgs& args, Share<Table, RowsInFlight>& share,
                                bool are_long) {
  const uint32_t lane = threadIdx.x % kWarpSize, num_pieces = share.columns.count / N;
  const uint32_t num_slices = (num_pieces - 1) / kWarpSize + 1;
  const uint32_t team_size = (num_pieces - 1) / num_slices + 1, num_teams = kWarpSize / team_size;
  const uint32_t team = lane / team_size, member = lane % team_size;
  constexpr int kRows = Share<Table, RowsInFlight>::rows_in_flight(N);
  const int window = share.kStagedPerThread * team_size;
  auto* rows = share.of_warp[threadIdx.x / kWarpSize].rows + team * (window + 1);
  TaskQueue& tasks = are_long ? share.long_tasks : share.short_tasks;
  const uint32_t start = are_long ? 0 : share.order.num_long();
  const uint32_t end = are_long ? share.order.num_long() : share.bags.count;

  for (uint32_t task = TaskQueue::first();; task = tasks.next()) {
    const uint32_t first = start + task / num_slices * num_teams;
    if (first >= end) return;
    const uint32_t bag = share.order.bags[min(first + team, end - 1)];
    const uint32_t piece = task % num_slices * team_size + member;
    const bool has_bag = team < num_teams && first + team < end;
    Vector<SumOf<Table>, N> sums = {};
    for (int64_t done = 0;; done += window) {
      const int num_rows = has_bag ? clamp(share.length_of(bag) - done, window) : 0;
      if (!__any_sync(kWholeWarp, num_rows)) break;
      __syncwarp();
      const int64_t position = share.offsets[bag] + done;
      stage<RowsInFlight>(args.tables, share.table, position, num_rows, member, team_size, rows);
      __syncwarp();
      add_as_thread<Table, kRows>(rows, piece < num_pieces ? num_rows : 0,
                                  share.columns.first + piece * N, sums);
    }
    if (has_bag && piece < num_pieces) share.store(args, bag, piece * N, sums);
  }
}

// A task is a slice of the columns of a long bag: as wide as may be, but so that all warps get one.
template <int N, int RowsInFlight, class Table>
__device__ void pool_in_warps(const PooledArgs& args, Share<Table, RowsInFlight>& share) {
  constexpr uint32_t kMaxLanes = WarpAdder<Table>::kMaxLanesPerRow;
  const uint32_t lane = threadIdx.x % kWarpSize, width = share.columns.count;
  const uint32_t warps_per_bag = max(kWarps / share.order.num_long(), 1u);
  const uint32_t wanted = min((width / N - 1) / warps_per_bag + 1, kMaxLanes);
  const uint32_t lanes_per_row = 1 << (32 - __clz(wanted - 1));
  const uint32_t slice_width = lanes_per_row * N, num_slices = (width - 1) / slice_width + 1;

  for (uint32_t task = TaskQueue::first();; task = share.long_tasks.next()) {
    if (task / num_slices >= share.order.num_long()) return;
    const uint32_t bag = share.order.bags[task / num_slices];
    const uint32_t first = task % num_slices * slice_width, count = min(width - first, slice_width);
    const auto sum = share.of_warp[threadIdx.x / kWarpSize].adder.template add<N>(
        args.tables, share.table, share.offsets[bag], share.offsets[bag + 1],
        share.columns.first + first, count, lanes_per_row);
    if (lane < count) share.template store<1>(args, bag, first + lane, {sum});
  }
}

// The ids are read again only by a thread that has not seen all of its own to be in range.
template <int RowsInFlight, class Table>
__device__ void count_faults(const PooledArgs& args, const Share<Table, RowsInFlight>& share,
                             bool are_in_range) {
  uint32_t num_faults = 0;
#pragma unroll 1
  for (uint32_t bag = threadIdx.x; bag < share.bags.count; bag += kThreads) {
    const int64_t stated = args.bags.offsets[share.bags.first_bag + bag];
    num_faults += stated != share.offsets[bag] || share.length_of(bag) < 0;
  }
  const int64_t end = are_in_range ? 0 : share.offsets[share.bags.count];
#pragma unroll 4
  for (int64_t position = share.offsets[0] + threadIdx.x; position < end; position += kThreads) {
    const int64_t id = args.tables.ids[position];
    num_faults += id != kPadding && !share.table.holds(id);
  }
  args.faults.report(num_faults);
}

// Describing a share is a chain of reads. So a warp first brings the entries near the likely
// feature, and at both ends, into the L1 cache, all at once.
__device__ void prefetch_description(const PooledArgs& args, uint32_t likely) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t feature = lane < 2 ? lane * args.bags.num_features : likely + lane % 8 - 3;
  const auto read = [&](const Indices& list) {
    return load_or_zeros<int>(feature < list.size, list.data + feature * list.stride_bytes);
  };
  const int bits = read(args.columns.dim_offsets) ^ read(args.tables.placements) ^
                   read(args.tables.weights_offsets) ^ read(args.tables.rows_per_table);
  // Any use keeps the loads, which are faster here than the prefetch instruction.
  if (bits == INT32_MIN) finish_issuing_loads();
}

// Finds the block's bags, and fills in its share up to the offsets. Returns the number of bags.
// One warp describes, and one checks the deal, while the others read offsets: if the deal is even,
// the three waits for memory overlap. If not, the block starts over.
template <class Table, int RowsInFlight>
__device__ uint32_t set_up(const PooledArgs& args, Share<Table, RowsInFlight>& share, uint32_t part,
                           uint32_t block) {
  const Indices &ids = args.tables.ids, &offsets = args.bags.offsets;
  const uint32_t warp = threadIdx.x / kWarpSize;
  BagRange bags = args.bags.deal_evenly(block);
  bool was_searched = false;
  if (warp == kWarps - 1) {
    share.order.clear();
    prefetch_description(args, bags.feature);
  } else if (warp == kWarps - 2 && args.bags.need_a_search()) {
    const BagRange found = args.bags.search(block);
    if (threadIdx.x % kWarpSize == 0) share.found = found;
    was_searched = true;
  }
#pragma unroll 1
  for (;; bags = share.found, was_searched = false) {
    if (bags.count > 0) {
      if (threadIdx.x == kThreads - 1) share.describe(args, bags, part);
#pragma unroll 1
      for (uint32_t bag = threadIdx.x; bag <= bags.count; bag += kThreads) {
        share.offsets[bag] = args.tables.repairs_faults()
                                 ? repaired_offset(ids, offsets, bags.first_bag + bag)
                                 : clamp(offsets[bags.first_bag + bag], ids.size);
      }
    }
    if (!__syncthreads_or(was_searched)) return bags.count;
  }
}

// Registers buy either many threads, or many rows in flight in each.
template <class Table, int RowsInFlight, int BlocksPerSm>
__global__ __launch_bounds__(kThreads, BlocksPerSm) void pooled_kernel(
    const __grid_constant__ PooledArgs args) {
  using OwnShare = Share<Table, RowsInFlight>;
  __shared__ OwnShare share;

  if (args.faults.count) args.faults.check_the_end(args.tables.ids, args.bags.offsets);

  const auto [part, block] = args.blocks_per_part.divide_narrow(blockIdx.x);
  const uint32_t num_bags = set_up(args, share, part, block);
  if (num_bags == 0) return;

  const Columns columns = share.columns;
  if (columns.count == 0) return;
  if (!columns.is_as_stated) {
    // The host cannot see that D_offsets and total_D disagree, so the result shows it.
    return for_each_piece(num_bags, columns.count, [&](uint32_t bag, uint32_t column) {
      share.template store<1>(args, bag, column, {NAN});
    });
  }

  const int64_t first_id = share.offsets[0], num_ids = share.offsets[num_bags] - first_id;
  const int64_t max_length = share.longest_short_bag(num_ids);
  bool is_usual =
      static_cast<uint64_t>(num_ids) <= OwnShare::kStagedRows && share.bags.num_halvings == 0;
  const bool are_in_range =
      is_usual && stage<RowsInFlight>(args.tables, share.table, first_id, num_ids, threadIdx.x,
                                      kThreads, share.rows);
  if (args.faults.count && part == 0) count_faults(args, share, are_in_range);
#pragma unroll 1
  for (uint32_t bag = threadIdx.x; bag < num_bags; bag += kThreads) {
    const uint64_t length = share.length_of(bag);
    is_usual &= length <= max(max_length, OwnShare::kAlwaysUsual);
  }
  constexpr int kMaxWidth = OwnShare::kMaxWidth, kWarpWidth = WarpAdder<Table>::kMaxWidth;
  if (__syncthreads_and(is_usual)) {
    return with_width<kMaxWidth>(share.piece_width,
                                 [&](auto width) { pool_staged_bags<width>(args, share); });
  }
  share.order.template sort<kThreads>(share.offsets, num_bags, max_length);
  const bool has_long_bags = share.order.num_long() > 0;
  const bool uses_warps = has_long_bags && share.gives_long_bags_to_warps();
  if (uses_warps && share.alignment % kWarpWidth == 0) {
    pool_in_warps<kWarpWidth>(args, share);
  } else if (uses_warps) {
    pool_in_warps<1>(args, share);
  }
  // The loop saves code.
#pragma unroll 1
  for (int are_long = has_long_bags && !uses_warps; are_long >= 0; --are_long) {
    with_width<kMaxWidth>(are_long ? OwnShare::kLongWidth : share.piece_width,
                          [&](auto width) { pool_in_windows<width>(args, share, are_long); });
  }
}

template <class Row>
auto kernel_for(const PooledArgs& args) {
  using Plain = PlainTable<Row>;
  using General = GeneralTable<Row>;
  // Only the usual formats are worth more than one instance.
  if constexpr (sizeof(Row) > sizeof(void*) || sizeof(typename Row::Sum) > sizeof(float)) {
    return pooled_kernel<General, 4, 6>;
  } else if (args.tables.sample_weights || args.tables.cache.data) {
    return args.depth == Depth::kDeep ? pooled_kernel<General, 16, 4>
                                      : pooled_kernel<General, 4, 8>;
  } else {
    if (args.depth == Depth::kShallow) return pooled_kernel<Plain, 4, 10>;
    if (args.depth == Depth::kMedium) return pooled_kernel<Plain, 8, 8>;
    if (args.depth == Depth::kDeep) return pooled_kernel<Plain, 16, 4>;
    return pooled_kernel<Plain, kDeepest, 4>;
  }
}

}  // namespace

extern "C" cudaError_t serrate_pooled_lookup(const PooledArgs& args, cudaStream_t stream) {
  const int64_t num_blocks = args.blocks_per_part.value << args.parts_shift;
  const Grid grid = {num_blocks, kThreads};
  return with_row(args.tables, [&](auto row) {
    return launch(kernel_for<decltype(row)>(args), grid, stream, args);
  });
}

}  // namespace serrate::embedding
