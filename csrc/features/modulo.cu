// fused_uint64_mod: each id modulo its column's modulus, both read as uint64. -1 mod 10 is 5.
//
// A thread divides once, for the reciprocal, while its loads are in flight, and then only
// multiplies. A modulus of zero leaves the ids as they are. Memory limits the speed.

#include "common/divisor.cuh"
#include "features/columns.cuh"

namespace serrate::features {

struct Modulus {
  const uint64_t* on_device;  // or null
  uint64_t from_host;
};

static_assert(sizeof(Column<Modulus>) == 48);

namespace {

template <class T>
struct Modulo {
  using Input = T;

  template <int N>
  __device__ static void apply(const Modulus& modulus, const T (&ids)[N], int64_t (&results)[N]) {
    const auto divisor = Divisor::of(modulus.on_device ? *modulus.on_device : modulus.from_host);
#pragma unroll
    for (int i = 0; i < N; ++i) results[i] = divisor.divide(int64_t{ids[i]}).remainder;
  }
};

}  // namespace

extern "C" cudaError_t serrate_modulo(const ColumnsArgs<Modulus>& args, cudaStream_t stream) {
  return args.input_bytes == sizeof(int64_t) ? launch_columns<Modulo<int64_t>>(args, stream)
                                             : launch_columns<Modulo<int32_t>>(args, stream);
}

}  // namespace serrate::features
