// The pooled lookup: output[b, columns of t] = the sum or mean of the rows that bag (t, b) names.
//
// A block owns consecutive bags of one feature, so its ids are consecutive too. It first stages
// them: it locates their rows, one id per thread, into shared memory. So ids are read coalesced and
// checked once, and no row has to wait for its id. Then a thread owns a vector, up to 16 bytes of
// columns, of one bag. A row of 128 floats takes a warp, and eight rows of 16 floats share one; a
// width of 20 packs as tightly. Much wider rows are cut into tiles, which go to different blocks.
//
// Speed is a matter of bytes in flight, so no thread should wait for another's bag. If the ids are
// too many to stage at once, each warp goes its own way, a window of ids at a time. And a bag that
// would keep its threads busy long after the rest have finished gets more rows in flight: from more
// threads with narrower vectors, or from whole warps.
// Results do not depend on any of these choices, and repeat bit for bit.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "embedding/batch/columns.cuh"
#include "embedding/lookup/add.cuh"
#include "embedding/lookup/assignment.cuh"
#include "embedding/lookup/bag_order.cuh"
#include "embedding/tables/output.cuh"

namespace serrate::embedding {

struct PooledArgs {  // [rust]
  Sources sources;
  BagAssignment bags;
  FeatureColumns columns;
  OutputMatrix output;
  FaultCounter faults;
  Divisor blocks_per_tile;
  uint32_t tiles_shift;  // A row is cut into 2^tiles_shift tiles of columns.
  Depth depth;
  bool take_mean;
};

namespace {

constexpr int kThreads = kPooledThreads;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kNeverLong = 16;  // A bag of this many ids never counts as long.
// From this mean length on, more rows in flight are worth what windows cost.
constexpr int kLengthForWindows = 48;

// Long bags of narrow rows take as long as the longest one's chain of waits for memory. The deepest
// kernel shortens that chain: it has twice the rows in flight, in vectors of half the width, and it
// stages more ids at once. More still would leave too little of the L1 cache for popular rows.
constexpr int kDeepest = 32;

// A team locates the `count` rows from `position` on. Returns whether the ids that this `member`
// has seen were all in range.
template <int RowsInFlight, class Source>
__device__ bool stage(const Sources& sources, const Source source, int64_t position, int count,
                      int member, int team_size, typename Source::Row* rows) {
  constexpr int kIdsInFlight = RowsInFlight == kDeepest ? 16 : std::min(RowsInFlight, 8);
  bool are_in_range = true;
#pragma unroll 1
  for (int first = member; first < count; first += kIdsInFlight * team_size) {
    typename Source::Entry entries[kIdsInFlight];
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      entries[i] = source.fetch(sources, position + min(first + i * team_size, count - 1));
    }
    finish_issuing_loads();
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      const int slot = first + i * team_size;
      if (slot < count) rows[slot] = source.locate(sources, entries[i]);
      are_in_range &= source.map().holds(entries[i].id);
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

// The bags and columns of one block. This lives in shared memory, and is worked out once: integer
// instructions are what short bags run out of, so no warp repeats another's set-up.
template <class Source, int RowsInFlight>
struct BlockWork {
  using Row = typename Source::Row;
  using Sum = SumOf<Source>;
  static constexpr bool kIsDeepest = RowsInFlight == kDeepest;
  static constexpr int kMaxWidth = kIsDeepest ? Row::kMaxWidth / 2 : Row::kMaxWidth;
  static constexpr int kStagedPerThread = kIsDeepest ? 20 : kUsualStagedPerThread;
  static constexpr int kStagedRows = kThreads * kStagedPerThread;
  // A block with no longer bag is done sooner if it leaves them all to threads.
  static constexpr int64_t kAlwaysUsual = kIsDeepest ? 256 : kNeverLong;

  // Each served format has its own loops, and longer ones would overflow the instruction cache.
  static constexpr int kRowsInWindows = Source::kIsServed ? 4 : RowsInFlight;
  // Outside the usual case, the registers that narrower vectors leave free hold more rows. That
  // takes rows with no scale or format of their own, and works down to a vector of kLongWidth.
  static constexpr int kMostRowsInFlight = Source::kIsServed ? 2 * kRowsInWindows
                                           : sizeof(Row) <= 16 && sizeof(Sum) == sizeof(float)
                                               ? std::min(4 * RowsInFlight, kDeepest)
                                               : RowsInFlight;
  static constexpr int kLongWidth = kMaxWidth * kRowsInWindows / kMostRowsInFlight;
  static constexpr uint32_t kWarpsElements = kWarps * WarpAdder<Source>::kElementsPerStep;

  __device__ static constexpr int rows_in_flight(int vector_width) {
    return vector_width == kMaxWidth   ? kRowsInWindows
           : vector_width > kLongWidth ? 2 * kRowsInWindows
                                       : kMostRowsInFlight;
  }

  Source source;
  BagRange bags;
  ColumnRange columns;  // They count from the table's first column.
  int64_t output_start;
  uint32_t output_stride;
  uint32_t alignment;
  uint32_t vector_width;
  bool prefers_windows;
  TaskQueue long_tasks, short_tasks;
  int64_t offsets[kMaxBagsPerBlock + 1];  // They are clamped to the ids.
  BagOrder order;
  union {
    BagRange found;  // A search leaves its result here.
    Row rows[kStagedRows];
    union {
      // A gap after each team's rows avoids bank conflicts.
      Row rows[kWarpSize * (kStagedPerThread + 1)];
      WarpAdder<Source> adder;
    } of_warp[kWarps];
  };

  __device__ int64_t length_of(uint32_t bag) const { return offsets[bag + 1] - offsets[bag]; }

  // One thread calls this.
  __device__ void describe(const PooledArgs& args, const BagRange& range, uint32_t tile) {
    constexpr uint32_t kGrain = kWarpSize * Row::kMaxWidth;
    bags = range;
    const ColumnRange all = args.columns.of(bags.feature);
    const uint32_t tile_width = (((all.count - 1) / kGrain >> args.tiles_shift) + 1) * kGrain;
    const Source own = Source::of(args.sources, bags.feature, all.count);
    const uint32_t first = min(uint64_t{tile} * tile_width, uint64_t{all.count});
    source = own;
    columns = {first, min(all.count - first, tile_width), all.is_as_stated};

    int64_t start = all.first;
    uint32_t stride = args.output.width;
    if (args.bags.variable.exists()) {
      start = args.bags.variable.output_start(bags.segment, all.count);
      stride = all.count;
      if (start < 0) columns.count = 0;
      if (start < 0 && args.faults.count) {
        args.faults.report(tile == 0 && bags.first_sample == 0, bags.feature);
      }
    }
    output_start = start + bags.first_sample * stride + first;
    output_stride = stride;

    const uint32_t origin =
        reinterpret_cast<uintptr_t>(args.output.data) >> size_shift(args.output.format);
    alignment = own.alignment(args.sources) | (origin | start | stride) % OutputMatrix::kStoreWidth;
    const int shift = size_shift(args.sources.tables.format);
    // Narrower vectors put idle threads to work, down to one register each.
    const uint32_t widest = 1 << (__ffs(alignment | kMaxWidth) - 1),
                   narrowest = max(4u >> shift, 1u);
    const uint64_t num_sums = uint64_t{bags.count} * columns.count;
    uint32_t width = widest;
    while (width > narrowest && num_sums <= width * (kThreads / 2)) width /= 2;
    vector_width = width;
    // Only the windows make use of the registers that this has set free.
    prefers_windows = width < widest && RowsInFlight <= 8;
    long_tasks.num_taken = short_tasks.num_taken = 0;
  }

  // A bag is long if it has over twice a thread's mean number of rows, unless whole warps would
  // have no more of them in flight, and narrower vectors less than four times as many.
  __device__ int64_t longest_short_bag(int64_t num_ids) const {
    const uint32_t depth = rows_in_flight(vector_width);
    if (uint64_t{columns.count} * depth >= kWarpsElements && kMostRowsInFlight < 4 * depth) {
      return INT64_MAX;
    }
    const uint32_t num_vectors = columns.count >> (__ffs(vector_width) - 1);
    // From 17 columns on, a single warp has fewer rows in flight than the deepest thread.
    const int never_long = depth == kDeepest && columns.count > 16 ? 1024 : kNeverLong;
    return never_long + max(num_ids, int64_t{0}) * num_vectors / (kThreads / 2);
  }

  // Warps load fewer elements at once than threads do, but more rows if there are few columns.
  __device__ bool gives_long_bags_to_warps() const {
    const uint64_t threads_elements =
        uint64_t{order.num_long()} * columns.count * kMostRowsInFlight;
    return vector_width <= kLongWidth || threads_elements <= kWarpsElements / 2;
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
static_assert(sizeof(BlockWork<PlainSource<FloatRow<float>>, 8>) <= 11776);

// Assigns the vectors of `num_bags` rows, `num_vectors` in each, to the block's threads in turn.
template <class Visit>
__device__ void for_each_vector(uint32_t num_bags, uint32_t num_vectors, Visit visit) {
  const uint32_t bag_step = kThreads / num_vectors, vector_step = kThreads % num_vectors;
  uint32_t bag = threadIdx.x / num_vectors, vector = threadIdx.x % num_vectors;
  while (bag < num_bags) {
    visit(bag, vector);
    bag += bag_step;
    vector += vector_step;
    if (vector >= num_vectors) vector -= num_vectors, ++bag;
  }
}

// The usual case: all the block's ids have been staged, in order.
template <int N, int RowsInFlight, class Source>
__device__ void pool_staged_bags(const PooledArgs& args,
                                 const BlockWork<Source, RowsInFlight>& work) {
  const uint32_t first_id = work.offsets[0];  // The low halves suffice for differences.
  for_each_vector(work.bags.count, work.columns.count / N, [&](uint32_t bag, uint32_t vector) {
    const uint32_t start = work.offsets[bag], end = work.offsets[bag + 1];
    Vector<SumOf<Source>, N> sums = {};
    add_as_thread<RowsInFlight>(args.sources, work.source, work.rows + (start - first_id),
                                end - start, work.columns.first + vector * N, sums);
    work.store(args, bag, vector * N, sums);
  });
}

// Otherwise a warp splits into teams with a lane for each vector. A task is a bag for each team, or
// a slice of the columns of one if that takes several warps. A team stages its own ids. One call
// takes either the long bags or the others.
template <int N, int RowsInFlight, class Source>
__device__ void pool_in_windows(const PooledArgs& args, BlockWork<Source, RowsInFlight>& work,
                                bool are_long) {
  const uint32_t lane = threadIdx.x % kWarpSize, num_vectors = work.columns.count / N;
  const uint32_t num_slices = (num_vectors - 1) / kWarpSize + 1;
  const uint32_t team_size = (num_vectors - 1) / num_slices + 1, num_teams = kWarpSize / team_size;
  const uint32_t team = lane / team_size, member = lane % team_size;
  using Work = BlockWork<Source, RowsInFlight>;
  constexpr int kRows = Work::rows_in_flight(N);
  const int window = work.kStagedPerThread * team_size;
  auto* rows = work.of_warp[threadIdx.x / kWarpSize].rows + team * (window + 1);
  TaskQueue& tasks = are_long ? work.long_tasks : work.short_tasks;
  const uint32_t start = are_long ? 0 : work.order.num_long();
  const uint32_t end = are_long ? work.order.num_long() : work.bags.count;

  for (uint32_t task = TaskQueue::first();; task = tasks.next()) {
    const uint32_t first = start + task / num_slices * num_teams;
    if (first >= end) return;
    const uint32_t bag = work.order.bags[min(first + team, end - 1)];
    const uint32_t vector = task % num_slices * team_size + member;
    const bool has_bag = team < num_teams && first + team < end;
    Vector<SumOf<Source>, N> sums = {};
    for (int64_t done = 0;; done += window) {
      const int num_rows = has_bag ? clamp(work.length_of(bag) - done, window) : 0;
      if (!__any_sync(kWholeWarp, num_rows)) break;
      __syncwarp();
      const int64_t position = work.offsets[bag] + done;
      stage<Work::kRowsInWindows>(args.sources, work.source, position, num_rows, member, team_size,
                                  rows);
      __syncwarp();
      add_as_thread<kRows>(args.sources, work.source, rows, vector < num_vectors ? num_rows : 0,
                           work.columns.first + vector * N, sums);
    }
    if (has_bag && vector < num_vectors) work.store(args, bag, vector * N, sums);
  }
}

// A task is a slice of the columns of a long bag: as wide as may be, but so that all warps get one.
template <int N, int RowsInFlight, class Source>
__device__ void pool_in_warps(const PooledArgs& args, BlockWork<Source, RowsInFlight>& work) {
  constexpr uint32_t kMaxLanes = WarpAdder<Source>::kMaxLanesPerRow;
  const uint32_t lane = threadIdx.x % kWarpSize, width = work.columns.count;
  const uint32_t warps_per_bag = max(kWarps / work.order.num_long(), 1u);
  const uint32_t wanted = min((width / N - 1) / warps_per_bag + 1, kMaxLanes);
  const uint32_t lanes_per_row = 1 << (32 - __clz(wanted - 1));
  const uint32_t slice_width = lanes_per_row * N, num_slices = (width - 1) / slice_width + 1;

  for (uint32_t task = TaskQueue::first();; task = work.long_tasks.next()) {
    if (task / num_slices >= work.order.num_long()) return;
    const uint32_t bag = work.order.bags[task / num_slices];
    const uint32_t first = task % num_slices * slice_width, count = min(width - first, slice_width);
    const auto sum = work.of_warp[threadIdx.x / kWarpSize].adder.template add<N>(
        args.sources, work.source, work.offsets[bag], work.offsets[bag + 1],
        work.columns.first + first, count, lanes_per_row);
    if (lane < count) work.template store<1>(args, bag, first + lane, {sum});
  }
}

// The ids are read again only by a thread that has not seen all of its own to be in range.
template <int RowsInFlight, class Source>
__device__ void count_faults(const PooledArgs& args, const BlockWork<Source, RowsInFlight>& work,
                             bool are_in_range) {
  uint32_t num_faults = 0;
#pragma unroll 1
  for (uint32_t bag = threadIdx.x; bag < work.bags.count; bag += kThreads) {
    const int64_t stated = args.bags.offsets[work.bags.first_bag + bag];
    num_faults += stated != work.offsets[bag] || work.length_of(bag) < 0;
  }
  const int64_t end = are_in_range ? 0 : work.offsets[work.bags.count];
#pragma unroll 4
  for (int64_t position = work.offsets[0] + threadIdx.x; position < end; position += kThreads) {
    const int64_t id = args.sources.ids[position];
    num_faults += work.source.map().is_fault(id);
  }
  args.faults.report(num_faults, work.bags.feature);
}

// Describing a block's work is a chain of reads. So a warp first brings the entries near the likely
// feature, and at both ends, into the L1 cache, all at once.
template <class Source>
__device__ void prefetch_description(const PooledArgs& args, uint32_t likely) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t feature = lane < 2 ? lane * args.bags.num_features : likely + lane % 8 - 3;
  int bits = args.columns.dim_offsets.touch(feature) ^
             args.sources.tables.touch(feature, args.bags.num_features);
  if (Source::kIsServed) bits ^= args.sources.served.touch(feature, args.bags.num_features);
  // Any use keeps the loads, which are faster here than the prefetch instruction.
  if (bits == INT32_MIN) finish_issuing_loads();
}

// Finds the block's bags, and fills in its work up to the offsets. Returns the number of bags.
// One warp describes, and one looks for a busy feature, while the others read offsets. If none is
// busy, the three waits for memory overlap, which saves 3% of a lookup of popular rows.
template <class Source, int RowsInFlight>
__device__ uint32_t set_up(const PooledArgs& args, BlockWork<Source, RowsInFlight>& work,
                           uint32_t tile, uint32_t block) {
  const Indices &ids = args.sources.ids, &offsets = args.bags.offsets;
  const uint32_t warp = threadIdx.x / kWarpSize;
  BagRange bags = args.bags.assign_evenly(block);
  bool was_searched = false;
  if (warp == kWarps - 1) {
    work.order.clear();
    prefetch_description<Source>(args, bags.feature);
  } else if (warp == kWarps - 2 && args.bags.need_a_search(args.columns.dim_offsets)) {
    const BagRange found = args.bags.search(block, args.columns.dim_offsets, work.kMaxWidth);
    if (threadIdx.x % kWarpSize == 0) work.found = found;
    was_searched = true;
  }
#pragma unroll 1
  for (;; bags = work.found, was_searched = false) {
    if (bags.count > 0) {
      if (threadIdx.x == kThreads - 1) work.describe(args, bags, tile);
#pragma unroll 1
      for (uint32_t bag = threadIdx.x; bag <= bags.count; bag += kThreads) {
        work.offsets[bag] = args.sources.repairs_faults
                                ? repaired_offset(ids, offsets, bags.first_bag + bag)
                                : clamp(offsets[bags.first_bag + bag], ids.size);
      }
    }
    if (!__syncthreads_or(was_searched)) return bags.count;
  }
}

// Registers buy either many threads, or many rows in flight in each.
template <class Source, int RowsInFlight, int BlocksPerSm>
__global__ __launch_bounds__(kThreads, BlocksPerSm) void pooled_kernel(
    const __grid_constant__ PooledArgs args) {
  using Work = BlockWork<Source, RowsInFlight>;
  __shared__ Work work;

  if (args.faults.count) {
    args.faults.check_the_end(args.sources.ids, args.bags.offsets, args.bags.num_features - 1);
  }

  const auto [tile, block] = args.blocks_per_tile.divide_narrow(blockIdx.x);
  const uint32_t num_bags = set_up(args, work, tile, block);
  if (num_bags == 0) return;

  const ColumnRange columns = work.columns;
  if (columns.count == 0) return;
  if (!columns.is_as_stated) {
    // The host cannot see that D_offsets and total_D disagree, so the result shows it.
    return for_each_vector(num_bags, columns.count, [&](uint32_t bag, uint32_t column) {
      work.template store<1>(args, bag, column, {NAN});
    });
  }

  const int64_t first_id = work.offsets[0], num_ids = work.offsets[num_bags] - first_id;
  const int64_t max_length = work.longest_short_bag(num_ids);
  bool is_usual = static_cast<uint64_t>(num_ids) <= Work::kStagedRows &&
                  !(work.prefers_windows && num_ids > kLengthForWindows * num_bags);
  const bool are_in_range =
      is_usual && stage<RowsInFlight>(args.sources, work.source, first_id, num_ids, threadIdx.x,
                                      kThreads, work.rows);
  if (args.faults.count && tile == 0) count_faults(args, work, are_in_range);
#pragma unroll 1
  for (uint32_t bag = threadIdx.x; bag < num_bags; bag += kThreads) {
    const uint64_t length = work.length_of(bag);
    is_usual &= length <= max(max_length, Work::kAlwaysUsual);
  }
  constexpr int kMaxWidth = Work::kMaxWidth, kWarpWidth = WarpAdder<Source>::kMaxWidth;
  if (__syncthreads_and(is_usual)) {
    return with_width<kMaxWidth>(work.vector_width,
                                 [&](auto width) { pool_staged_bags<width>(args, work); });
  }
  work.order.template sort<kThreads>(work.offsets, num_bags, max_length);
  const bool has_long_bags = work.order.num_long() > 0;
  const bool uses_warps = has_long_bags && work.gives_long_bags_to_warps();
  if (uses_warps && work.alignment % kWarpWidth == 0) {
    pool_in_warps<kWarpWidth>(args, work);
  } else if (uses_warps) {
    pool_in_warps<1>(args, work);
  }
  // The loop saves code.
#pragma unroll 1
  for (int are_long = has_long_bags && !uses_warps; are_long >= 0; --are_long) {
    with_width<kMaxWidth>(are_long ? Work::kLongWidth : work.vector_width,
                          [&](auto width) { pool_in_windows<width>(args, work, are_long); });
  }
}

template <class Kernel>
cudaError_t launch_pooled(Kernel kernel, const PooledArgs& args, cudaStream_t stream) {
  const int64_t num_blocks = args.blocks_per_tile.value << args.tiles_shift;
  return launch(kernel, Grid{num_blocks, kThreads}, stream, args);
}

}  // namespace

}  // namespace serrate::embedding
