// fused_multi_hash computes several hashes ((id * mul % prime + prime) % prime) % buckets of each
// id. Products and sums wrap, % has the sign of its dividend, and x % 0 is x.
//
// A thread loads its ids once for all hashes. While the loads are in flight, one thread for each
// hash computes its reciprocals. Memory limits the speed for primes up to 2^31, whose remainders
// need only 32 bits.

#include "common/divisor.cuh"
#include "features/columns.cuh"

namespace serrate::features {

// The parameters of a column's `size` hashes, and where their results go.
struct ColumnHashes {  // [rust]
  const uint64_t* muls;
  const int64_t* primes;
  const int64_t* bucket_nums;
  int64_t size;
  int64_t output_stride;  // The distance in elements from one hash's results to the next one's.
  // The distance in elements from the first hash's results to each hash's. If this is null,
  // `output_stride` applies.
  const int64_t* output_shifts;

  __device__ ColumnHashes of_column(uint32_t column) const {
    const int64_t first = column * size;
    return {muls + first, primes + first, bucket_nums + first, size, output_stride, nullptr};
  }
};

namespace {

struct Hash {
  uint64_t mul;
  int64_t prime;
  // These divide by the absolute values.
  Divisor by_prime, by_buckets;
  int64_t output_shift;

  __device__ static Hash of(const ColumnHashes& hashes, int64_t index) {
    const auto prime = load<int64_t>(hashes.primes + index);
    const auto buckets = load<int64_t>(hashes.bucket_nums + index);
    const int64_t output_shift = hashes.output_shifts ? load<int64_t>(hashes.output_shifts + index)
                                                      : index * hashes.output_stride;
    return {load<uint64_t>(hashes.muls + index), prime, Divisor::of(magnitude(prime)),
            Divisor::of(magnitude(buckets)), output_shift};
  }

  __device__ bool is_narrow() const {
    return prime > 0 && prime <= INT32_MAX && by_buckets.value <= UINT32_MAX;
  }

  __device__ int64_t narrow(int64_t id) const {
    // For a negative t, t mod p is p - 1 - (~t mod p).
    const int64_t product = id * mul, sign = product >> 63;
    const uint32_t residue = by_prime.narrow_remainder(product ^ sign);
    return by_buckets.divide_narrow(uint32_t((residue ^ sign) + (prime & sign))).remainder;
  }

  __device__ int64_t wide(int64_t id) const {
    const int64_t shifted = uint64_t(remainder(id * mul, by_prime)) + prime;
    return remainder(remainder(shifted, by_prime), by_buckets);
  }

  __device__ static int64_t remainder(int64_t dividend, const Divisor& divisor) {
    const uint64_t rest = divisor.divide(magnitude(dividend)).remainder;
    return dividend < 0 ? -rest : rest;
  }
};

template <class Id>
struct MultiHash {
  using Tile = features::Tile<4>;
  static constexpr int kBatch = kWarpSize;

  __device__ static void run(const Tile& tile, const ColumnHashes& hashes) {
    Id ids[Tile::kPerThread];
    tile.read(ids);
    __shared__ Hash batch[kBatch];
    for (int64_t first = 0; first < hashes.size; first += kBatch) {
      const int count = min(hashes.size - first, int64_t{kBatch});
      if (first > 0) __syncthreads();
      if (threadIdx.x < count) batch[threadIdx.x] = Hash::of(hashes, first + threadIdx.x);
      __syncthreads();
#pragma unroll 1
      for (int k = 0; k < count; ++k) {
        const Hash hash = batch[k];
        if (hash.is_narrow()) {
          tile.write<int64_t>([&](int i) { return hash.narrow(ids[i]); }, hash.output_shift);
        } else {
          tile.write<int64_t>([&](int i) { return hash.wide(ids[i]); }, hash.output_shift);
        }
      }
    }
  }
};

}  // namespace

extern "C" cudaError_t serrate_multi_hash(const ColumnsArgs<ColumnHashes>& args,
                                          cudaStream_t stream) {
  return launch_on_ids<MultiHash>(args, stream);
}

}  // namespace serrate::features
