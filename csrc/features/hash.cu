// fused_hash computes a 64-bit hash of each string. "hello" has the djb2 hash 210714636441.
//
// A thread hashes whole strings, one after the other, and fetches the next one's offsets meanwhile.
// For strings of a few words, integer arithmetic limits the speed about as much as memory does.

#include "features/columns.cuh"
#include "features/farm.cuh"
#include "features/murmur.cuh"
#include "features/powers.cuh"

namespace serrate::features {
namespace {

constexpr uint64_t kDjb2Seed = 5381;   // [rust: u64]
constexpr uint64_t kDjb2Base = 33;     // [rust: u64]
constexpr uint64_t kSdbmBase = 65599;  // [rust: u64]

struct PositiveFarm {
  __device__ static uint64_t of(const String& string) { return Farm::of(string) & INT64_MAX; }
};

// Computes hash = hash * Base + byte, over signed bytes.
template <uint64_t Seed, uint64_t Base>
struct Polynomial {
  __device__ static uint64_t of(const String& string) {
    constexpr uint64_t kWordPower = Powers<Base>().at[kWordBytes];
    uint64_t hash = Seed;
    const uint64_t rest =
        string.for_each_word([&](uint64_t word) { hash = hash * kWordPower + of_word(word); });
    // The last bytes are shifted to the word's end, since leading zeros add nothing.
    const int left = string.length & (kWordBytes - 1);
    return hash * power<Base>(left) + of_word(rest << 8 << 8 * (kWordBytes - 1 - left));
  }

  __device__ static uint64_t of_word(uint64_t word) {
    uint64_t sum = 0;
#pragma unroll
    for (int i = 0; i < kWordBytes; i += 2)
      sum = sum * (Base * Base) + (byte(word, i) * int32_t{Base} + byte(word, i + 1));
    return sum;
  }

  __device__ static int32_t byte(uint64_t word, int index) { return int8_t(word >> 8 * index); }
};

template <class Function>
struct Hash {
  using Tile = features::Tile<4>;

  __device__ static void run(const Tile& tile, const Strings& strings) {
    auto next = strings.offsets(tile, tile.position(0));
#pragma unroll 1
    for (int i = 0; tile.has(i); ++i) {
      const String string = strings.between(next);
      next = strings.offsets(tile, tile.position(i + 1));
      store_streaming(tile.results<uint64_t>() + tile.position(i), Function::of(string));
    }
  }
};

template <class Function>
cudaError_t hash(const ColumnsArgs<Strings>& args, cudaStream_t stream) {
  return launch_listed<Hash<Function>>(args, stream);
}

}  // namespace

extern "C" cudaError_t serrate_farm(const ColumnsArgs<Strings>& args, cudaStream_t stream) {
  return hash<Farm>(args, stream);
}

extern "C" cudaError_t serrate_ev_farm(const ColumnsArgs<Strings>& args, cudaStream_t stream) {
  return hash<PositiveFarm>(args, stream);
}

extern "C" cudaError_t serrate_murmur(const ColumnsArgs<Strings>& args, cudaStream_t stream) {
  return hash<Murmur>(args, stream);
}

extern "C" cudaError_t serrate_djb2(const ColumnsArgs<Strings>& args, cudaStream_t stream) {
  return hash<Polynomial<kDjb2Seed, kDjb2Base>>(args, stream);
}

extern "C" cudaError_t serrate_sdbm(const ColumnsArgs<Strings>& args, cudaStream_t stream) {
  return hash<Polynomial<0, kSdbmBase>>(args, stream);
}

}  // namespace serrate::features
