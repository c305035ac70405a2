// Gives each distinct row of a batch its set if the cache lacks it, and else the number of sets.
// It also records the row's use.
//
// A thread owns a row. The L2 cache's rate limits the speed: a set is 256 bytes.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/cache/usage.cuh"

namespace serrate::embedding {

struct SurveyArgs {  // [rust]
  Indices rows;
  Indices num_rows;        // Its one entry says how many of `rows` count.
  Indices multiplicities;  // They come with `usage.counts`.
  int64_t invalid_row;     // [rust: i64]
  TagMatrix tags;
  UsageRecord usage;
  int32_t* sets;
};

namespace {

constexpr int kThreads = 128;

__global__ __launch_bounds__(kThreads) void survey_kernel(const __grid_constant__ SurveyArgs args) {
  const UsageRecord& usage = args.usage;
  const int64_t index = thread_in_grid(), num_rows = min(args.num_rows[0], args.rows.size);
  const int64_t row = index < num_rows ? args.rows[index] : kNoRow;
  if (usage.counts.has(row)) usage.counts[row] += args.multiplicities[index];

  const bool is_valid = row >= 0 && row != args.invalid_row;
  const uint32_t set = args.tags.set_of(row), hits = is_valid ? args.tags.ways_with(row, set) : 0;
  for (uint32_t ways = hits; ways; ways &= ways - 1) usage.touch(set * kWays + __ffs(ways) - 1);
  const bool is_miss = is_valid && !hits;
  if (index < args.rows.size) args.sets[index] = is_miss ? set : args.tags.num_sets.value;

  if (!usage.stats.exists()) return;
  const int num_misses = __syncthreads_count(is_miss);
  if (threadIdx.x == 0) {
    add_to(usage.stats, Stat::kMisses, num_misses);
    add_to(usage.stats, Stat::kLeftOut, num_misses);  // The commit takes off those that get a way.
  }
  if (index == 0) {
    add_to(usage.stats, Stat::kCalls, 1);
    add_to(usage.stats, Stat::kRequested, args.rows.size);
    add_to(usage.stats, Stat::kDistinct, num_rows);
  }
}

}  // namespace

extern "C" cudaError_t serrate_cache_survey(const SurveyArgs& args, cudaStream_t stream) {
  return launch(survey_kernel, Grid::of_threads(args.rows.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
