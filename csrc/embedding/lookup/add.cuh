// A thread or a warp adds up the rows of a bag. Both add them one after the other, in bag order, so
// they give the same bits as each other, as the CPU kernel and as FBGEMM's default kernel.
#pragma once

#include "common/launch.cuh"
#include "embedding/lookup/sources.cuh"

namespace serrate::embedding {

template <class Source>
using SumOf = typename Source::Row::Sum;

template <class Source, int RowsInFlight, int N, class Reader>
__device__ void add_in_batches(Reader read, const typename Source::Row* located, int num_rows,
                               uint32_t column, Vector<SumOf<Source>, N>& sums) {
  using Row = typename Source::Row;
  const auto add_batch = [&](int first, auto capacity, int count) {
    Row rows[capacity];
    typename decltype(read(Row{}))::template Bits<N> bits[capacity];
#pragma unroll
    for (int i = 0; i < capacity; ++i) rows[i] = i < count ? located[first + i] : Row{};
#pragma unroll
    for (int i = 0; i < capacity; ++i) bits[i] = read(rows[i]).template load<N>(column);
    finish_issuing_loads();
#pragma unroll
    for (int i = 0; i < capacity; ++i) {
      // Decoding a served row costs more than a branch.
      if (Source::kIsServed && i >= count) break;
      const auto values = read(rows[i]).template decode<N>(bits[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if constexpr (Source::kIsWeighted) {
          sums.at[j] = fma(rows[i].weight, values.at[j], sums.at[j]);
        } else {
          sums.at[j] += values.at[j];
        }
      }
    }
  };
  int first = 0;
  if constexpr (!Source::kIsServed || RowsInFlight > 4) {
#pragma unroll 1
    for (; first + RowsInFlight <= num_rows; first += RowsInFlight) {
      add_batch(first, Constant<RowsInFlight>{}, RowsInFlight);
    }
  }
  if constexpr (Source::kIsServed) {
    // One short loop for the rest leaves the instruction cache to the other formats.
#pragma unroll 1
    for (; first < num_rows; first += 4) add_batch(first, Constant<4>{}, num_rows - first);
    return;
  }
  // Slots without a row cost instructions too.
  const int rest = num_rows - first;
  if (rest == 1) {
    add_batch(first, Constant<1>{}, 1);
  } else if (RowsInFlight > 4 && rest > 4) {
    add_batch(first, Constant<RowsInFlight - 1>{}, rest);
  } else if (rest > 0) {
    add_batch(first, Constant<RowsInFlight == 4 ? 3 : 4>{}, rest);
  }
}

// One thread adds N columns of `num_rows` rows that have been located.
template <int RowsInFlight, class Source, int N>
__device__ void add_as_thread(const Sources& sources, const Source& source,
                              const typename Source::Row* located, int num_rows, uint32_t column,
                              Vector<SumOf<Source>, N>& sums) {
  source.template with_reader<N, RowsInFlight>(sources, [&](auto read, auto rows_in_flight) {
    add_in_batches<Source, rows_in_flight>(read, located, num_rows, column, sums);
  });
}

// A warp adds up to 32 columns of one long bag.
//
// A thread alone waits for memory once every few rows, 250 times for a bag of 1000. But only the
// additions have an order, and the loads have none. So in each step every lane loads a vector of
// four rows, which makes 16 to 128 rows, and passes them through shared memory to the lanes that
// each own a column. Those add one step while the next is in flight.
template <class Source>
struct WarpAdder {
  using Row = typename Source::Row;
  using Sum = SumOf<Source>;
  static constexpr int kRowsPerLane = 4;
  static constexpr int kMaxWidth = Row::kMaxWidth < 4 ? Row::kMaxWidth : 4;
  static constexpr int kElementsPerStep = kWarpSize * kRowsPerLane * kMaxWidth;
  static constexpr int kMaxLanesPerRow = kWarpSize / 4;

  // One column of a lane's rows.
  using Run = Vector<Sum, kRowsPerLane>;

  Run values[kMaxWidth][kWarpSize + 2];  // The padding spreads the owners over the banks.
  Run weights[Source::kIsWeighted ? kWarpSize : 1];

  // Returns, to lane i below `num_columns`, the sum of column `first_column + i`.
  // `lanes_per_row` is a power of two, and that many vectors of N hold the columns.
  template <int N>
  __device__ Sum add(const Sources& sources, const Source& source, int64_t start, int64_t end,
                     uint32_t first_column, uint32_t num_columns, uint32_t lanes_per_row) {
    const uint32_t lane = threadIdx.x % kWarpSize, shift = __ffs(lanes_per_row) - 1;
    const uint32_t column = (lane & (lanes_per_row - 1)) * N;
    const int rows_per_step = kRowsPerLane * kWarpSize >> shift;
    const int first_row = kRowsPerLane * (lane >> shift);

    // Past the end it fetches the last entry again, because a branch would make each fetch wait.
    typename Source::Entry entries[kRowsPerLane];
    const auto fetch = [&](int64_t position) {
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        entries[i] = source.fetch(sources, min(position + first_row + i, end - 1));
      }
    };

    const auto read = [&](const Row& row) { return source.readable(sources, row); };
    Sum sum = 0;
    int num_waiting = 0;
    fetch(start);
#pragma unroll 1
    for (int64_t position = start; position < end; position += rows_per_step) {
      const int num_rows = min(end - position, int64_t{rows_per_step});
      Row rows[kRowsPerLane];
      typename decltype(read(Row{}))::template Bits<N> bits[kRowsPerLane];
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        const bool is_wanted = column < num_columns && first_row + i < num_rows;
        rows[i] = is_wanted ? source.locate(sources, entries[i]) : Row{};
      }
#pragma unroll
      for (int i = 0; i < kRowsPerLane; ++i) {
        bits[i] = read(rows[i]).template load<N>(first_column + column);
      }
      fetch(position + rows_per_step);
      if (lane < num_columns) sum = add_waiting<N>(sum, num_waiting, lanes_per_row);
      pass_on<N>(read, rows, bits);
      num_waiting = num_rows;
    }
    return lane < num_columns ? add_waiting<N>(sum, num_waiting, lanes_per_row) : 0;
  }

 private:
  template <int N, class Reader, class Rows, class Bits>
  __device__ void pass_on(Reader read, const Rows& rows, const Bits& bits) {
    Run runs[N], run_weights;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const auto decoded = read(rows[i]).template decode<N>(bits[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) runs[j].at[i] = decoded.at[j];
      if constexpr (Source::kIsWeighted) run_weights.at[i] = rows[i].weight;
    }
    const uint32_t lane = threadIdx.x % kWarpSize;
    __syncwarp();
#pragma unroll
    for (int j = 0; j < N; ++j) values[j][lane] = runs[j];
    if constexpr (Source::kIsWeighted) weights[lane] = run_weights;
    __syncwarp();
  }

  template <int N>
  __device__ Sum add_waiting(Sum sum, int num_rows, uint32_t lanes_per_row) const {
    const uint32_t column = threadIdx.x % kWarpSize;
    uint32_t loader = column / N;
#pragma unroll 2
    for (int row = 0; row < num_rows; row += kRowsPerLane, loader += lanes_per_row) {
      const Run run = values[column % N][loader];
      if constexpr (Source::kIsWeighted) {
        const Run run_weights = weights[loader];
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) sum = fma(run_weights.at[i], run.at[i], sum);
      } else {
#pragma unroll
        for (const Sum value : run.at) sum += value;
      }
    }
    return sum;
  }
};

}  // namespace serrate::embedding
