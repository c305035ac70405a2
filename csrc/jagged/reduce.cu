// The sum, mean and maximum of each segment's rows. With weights, the sum is the forward pass of
// `matmul.cuh`.

#include <cuda/std/limits>

#include "jagged/reduce.cuh"

namespace serrate::jagged {
namespace {

template <class T>
struct WeightedSum {
  using State = Wide<T>;

  __device__ static State merge(State left, State right) { return left + right; }

  template <class Unit, int N>
  __device__ static void take(const Rows<Unit>& rows, Vector<State, N>& sums) {
    Vector<T, N> values[kRowsInFlight];
    T weights[kRowsInFlight];
    rows.load(rows.args.matmul.values, values);
    rows.load_weights(weights);
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums.at[i] += widen(weights[row]) * widen(values[row].at[i]);
    }
  }

  __device__ static T finish(const ReduceArgs& args, State sum, int64_t num_rows) {
    if constexpr (!std::is_integral_v<T>) {
      if (args.take_mean && num_rows > 0) sum /= num_rows;
    }
    return static_cast<T>(sum);
  }
};

template <class T>
struct Maximum {
  using Value = BuiltIn<T>;
  using Limits = cuda::std::numeric_limits<Value>;

  struct State {
    Value most = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  };

  // NaN wins.
  __device__ static State merge(State left, State right) {
    return right.most > left.most || right.most != right.most ? right : left;
  }

  template <class Unit, int N>
  __device__ static void take(const Rows<Unit>& rows, Vector<State, N>& maxima) {
    Vector<T, N> values[kRowsInFlight];
    rows.load(rows.args.matmul.values, values);
    finish_issuing_loads();
#pragma unroll
    for (int row = 0; row < kRowsInFlight && rows.has(row); ++row) {
#pragma unroll
      for (int i = 0; i < N; ++i) maxima.at[i] = merge(maxima.at[i], {Value(values[row].at[i])});
    }
  }

  // Adding zero makes one of the two zeros, whichever came first.
  __device__ static T finish(const ReduceArgs&, State state, int64_t num_rows) {
    return static_cast<T>(num_rows > 0 ? state.most + 0 : 0);
  }
};

}  // namespace

extern "C" cudaError_t serrate_weighted_sum(const ReduceArgs& args, cudaStream_t stream) {
  return launch_reduction<WeightedSum, true>(args, stream);
}

extern "C" cudaError_t serrate_maximum(const ReduceArgs& args, cudaStream_t stream) {
  return launch_reduction<Maximum, true>(args, stream);
}

}  // namespace serrate::jagged
