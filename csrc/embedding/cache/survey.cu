// For each distinct row of a batch, its set if the cache lacks it, and else the number of sets.
// The row's use goes on record.
//
// A thread owns a row. The L2 cache's rate limits the speed: a set is 256 bytes.

#include "common/indices.cuh"
#include "common/launch.cuh"
#include "embedding/cache/usage.cuh"

namespace serrate::embedding {

struct SurveyArgs {
  Indices rows;
  Indices num_rows;        // one entry: how many of `rows` count
  Indices multiplicities;  // only beside `usage.counts`
  int64_t invalid_row;
  Tags tags;
  Usage usage;
  int32_t* sets;
};

static_assert(sizeof(SurveyArgs) == 312);

namespace {

constexpr int kThreads = 128;

__global__ __launch_bounds__(kThreads) void survey_kernel(const __grid_constant__ SurveyArgs args) {
  const Usage& usage = args.usage;
  const int64_t index = thread_in_grid(), num_rows = min(args.num_rows[0], args.rows.size);
  const int64_t row = index < num_rows ? args.rows[index] : kNoRow;
  if (usage.counts.has(row)) usage.counts[row] += args.multiplicities[index];

  const bool is_valid = row >= 0 && row != args.invalid_row;
  const uint32_t set = args.tags.set_of(row), hits = is_valid ? args.tags.ways_with(row, set) : 0;
  for (uint32_t ways = hits; ways; ways &= ways - 1) usage.touch(set * kWays + __ffs(ways) - 1);
  const bool is_miss = is_valid && !hits;
  if (index < args.rows.size) args.sets[index] = is_miss ? set : args.tags.num_sets.value;

  if (!usage.stats.exist()) return;
  const int num_misses = __syncthreads_count(is_miss);
  if (threadIdx.x == 0) {
    usage.stats.add(Stats::kMisses, num_misses);
    usage.stats.add(Stats::kLeftOut, num_misses);  // Until they get a way.
  }
  if (index == 0) {
    usage.stats.add(Stats::kCalls, 1);
    usage.stats.add(Stats::kRequested, args.rows.size);
    usage.stats.add(Stats::kDistinct, num_rows);
  }
}

}  // namespace

extern "C" cudaError_t serrate_cache_survey(const SurveyArgs& args, cudaStream_t stream) {
  return launch(survey_kernel, Grid::of_threads(args.rows.size, kThreads), stream, args);
}

}  // namespace serrate::embedding
