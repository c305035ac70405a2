// Computes each row of a jagged output from its segment and its position in that segment.
//
// A block owns a tile of the output, whose spans are rows. A Rule says what it computes:
//   describe(segment, position)   returns a run of Rows, as `look_up_rows` requires.
//   start(row, column)            issues the loads for one Unit of a row.
//   finish(started, row, column)  returns that Unit, once the thread has started all of its own.
// A thread has its own copy of the rule's Memo, which `finish` gets too.
// Every output element is written exactly once.
#pragma once

#include "common/access.cuh"
#include "jagged/segments.cuh"

namespace serrate::jagged {

struct JaggedOutput {  // [rust: private]
  void* data;
  OutputShape shape;
  Indices offsets;  // There is at least one.
};

struct NoMemo {};

template <class Rule>
__global__ __launch_bounds__(kTileThreads) void by_position_kernel(
    const Tiling tiling, const __grid_constant__ JaggedOutput output,
    const __grid_constant__ Rule rule) {
  using Row = typename Rule::Row;
  const Tile tile(tiling);
  look_up_rows(tile, output.offsets, [&](int64_t segment, uint64_t position) {
    return rule.describe(segment, position);
  });

  const auto unit_at = [](int i) { return i * kTileThreads + threadIdx.x; };
  const auto row_and_column = [&](int i) {
    const auto [row, column] = tile.span_and_column(min(unit_at(i), tile.num_units - 1));
    return Division<uint32_t>{row,
                              row == 0 ? column + static_cast<uint32_t>(tile.skipped) : column};
  };
  decltype(rule.start(Row{}, 0)) started[Rule::kUnitsPerThread];
#pragma unroll
  for (int i = 0; i < Rule::kUnitsPerThread; ++i) {
    const auto [row, column] = row_and_column(i);
    started[i] = rule.start(tile.entry<Row>(row), column);
  }
  typename Rule::Memo memo = {};
  auto* units = static_cast<typename Rule::Unit*>(output.data) + tile.first_unit;
#pragma unroll
  for (int i = 0; i < Rule::kUnitsPerThread; ++i) {
    if (unit_at(i) >= tile.num_units) return;
    const auto [row, column] = row_and_column(i);
    store_streaming(units + unit_at(i),
                    rule.finish(started[i], tile.entry<Row>(row), column, memo));
  }
}

template <class Rule>
cudaError_t launch_by_position(const JaggedOutput& output, const Rule& rule, cudaStream_t stream) {
  const Tiling tiling(output.shape, kTileThreads * Rule::kUnitsPerThread);
  const Grid grid = tiling.grid(sizeof(typename Rule::Row));
  return launch(by_position_kernel<Rule>, grid, stream, tiling, output, rule);
}

}  // namespace serrate::jagged
