// fused_int64_to_string_int8 turns [123, -45] into the bytes "123-45" and the offsets [0, 3, 6].
//
// The host needs the number of bytes before it can allocate them, so there are three kernels:
//   Measure     puts each tile's number of bytes into the offset at its end,
//   Accumulate  turns those into real offsets, and gives each column's total,
//   Print       writes the bytes and the offsets in between.
// The values are read twice. Printing takes about as long as moving the bytes.

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/divisor.cuh"
#include "features/columns.cuh"
#include "features/powers.cuh"

namespace serrate::features {

// The parameters of `Measure` and `Accumulate`, whose output is the column's offsets.
struct ColumnTotal {  // [rust]
  int64_t* num_bytes;
  int64_t num_values;
};

namespace {

using ValueTile = Tile<4>;
constexpr int kMaxDigits = 19, kMaxLength = kMaxDigits + 1;

__device__ int count_digits(uint64_t value) {
  value |= 1;                                               // This gives 0 one digit.
  const int at_least = (64 - __clzll(value)) * 1233 >> 12;  // 1233 / 2^12 is just below log10(2).
  return at_least + (value >= power<10>(at_least));
}

__device__ int length_of(int64_t value) { return count_digits(magnitude(value)) + (value < 0); }

struct Measure {
  using Tile = ValueTile;

  __device__ static void run(const Tile& tile, const ColumnTotal&) {
    int64_t values[Tile::kPerThread];
    tile.read(values);
    int num_bytes = 0;
#pragma unroll
    for (int i = 0; i < Tile::kPerThread; ++i) num_bytes += tile.has(i) ? length_of(values[i]) : 0;
    using Reduce = cub::BlockReduce<int, kTileThreads>;
    __shared__ Reduce::TempStorage shared;
    num_bytes = Reduce(shared).Sum(num_bytes);
    if (threadIdx.x == 0) tile.results<int64_t>()[tile.size] = num_bytes;
  }
};

struct Accumulate {
  // Every column gets exactly one block, even an empty column.
  struct Tile : ValueTile {
    static int64_t count_for(int64_t) { return 1; }
  };

  __device__ static void run(const Tile& tile, const ColumnTotal& total) {
    constexpr int kPerThread = 8;
    using Scan = cub::BlockScan<int64_t, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage shared;
    int64_t* const offsets = tile.results<int64_t>();
    const int64_t num_tiles = ceil_div(total.num_values, Tile::kSize);
    const auto end_of = [&](int64_t index) {
      return offsets + min((index + 1) * Tile::kSize, total.num_values);
    };

    int64_t passed = 0;
    for (int64_t batch = 0; batch < num_tiles; batch += kPerThread * kTileThreads) {
      const int64_t first = batch + threadIdx.x * kPerThread;
      int64_t sums[kPerThread], batch_bytes;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) sums[i] = first + i < num_tiles ? *end_of(first + i) : 0;
      Scan(shared).InclusiveSum(sums, sums, batch_bytes);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (first + i < num_tiles) *end_of(first + i) = passed + sums[i];
      }
      passed += batch_bytes;
      __syncthreads();
    }
    if (threadIdx.x == 0) offsets[0] = 0, *total.num_bytes = passed;
  }
};

// Returns the four digits of a number below 10,000 as characters, in memory order. Each step splits
// all parts of the number in two at once, and divides by multiplying.
__device__ uint32_t four_digits(uint32_t number) {
  const uint32_t hundreds = number * 5243 >> 19;
  const uint32_t pairs = hundreds + ((number - 100 * hundreds) << 16);
  const uint32_t tens = pairs * 103 >> 10 & 0x000f000f;
  return tens + ((pairs - 10 * tens) << 8) + '0' * 0x01010101;
}

// Writes one group of four digits, counted from the right, of a number that has `count` digits and
// ends at `end`. It skips leading zeros.
template <int Group>
__device__ void print_group(uint32_t number, int count, char* end) {
  const uint32_t digits = four_digits(number);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int from_end = 4 * (Group + 1) - i;
    if (from_end <= kMaxDigits && from_end <= count) end[-from_end] = digits >> 8 * i;
  }
}

// A 64-bit division is slow, so the value is first split into chunks of eight digits.
__device__ void print(int64_t value, int length, char* text) {
  constexpr uint32_t kGroup = 10'000, kChunk = kGroup * kGroup;
  if (value < 0) *text = '-';
  char* const end = text + length;
  const int count = length - (value < 0);
  const uint64_t whole = magnitude(value), upper = whole / kChunk;
  const uint32_t low = whole - upper * kChunk;
  print_group<0>(low % kGroup, count, end);
  print_group<1>(low / kGroup, count, end);
  if (upper == 0) return;
  const uint64_t high = upper / kChunk;
  const uint32_t middle = upper - high * kChunk;
  print_group<2>(middle % kGroup, count, end);
  print_group<3>(middle / kGroup, count, end);
  print_group<4>(high, count, end);
}

// Copies from shared memory, where the bytes must have the same alignment as at their target.
__device__ void copy_out(const char* source, char* target, int num_bytes) {
  const int head = min(num_bytes, int(-uintptr_t(target) % kMaxAccessBytes));
  const int tail = num_bytes - (num_bytes - head) % kMaxAccessBytes;
  const int thread = threadIdx.x;
#pragma unroll 1
  for (int at = head + thread * kMaxAccessBytes; at < tail; at += kTileThreads * kMaxAccessBytes)
    store_streaming(target + at, *reinterpret_cast<const uint4*>(source + at));
  if (thread < head) target[thread] = source[thread];
  if (tail + thread < num_bytes) target[tail + thread] = source[tail + thread];
}

struct Print {
  using Tile = ValueTile;
  static constexpr int N = Tile::kPerThread;

  // A thread packs its N lengths into bit fields of one word, so that one scan sums them all.
  static constexpr int kBits = 64 / N;
  static_assert(kTileThreads * kMaxLength < 1 << kBits);

  __device__ static int field(uint64_t fields, int i) {
    return fields >> i * kBits & ((1 << kBits) - 1);
  }

  __device__ static void run(const Tile& tile, char* column_bytes) {
    int64_t values[N];
    tile.read(values);
    int64_t* const offsets = tile.results<int64_t>();
    const int64_t first_byte = offsets[0], end_byte = offsets[tile.size];

    uint64_t lengths = 0, starts, sums;
#pragma unroll
    for (int i = 0; i < N; ++i)
      lengths |= uint64_t(tile.has(i) ? length_of(values[i]) : 0) << i * kBits;
    using Scan = cub::BlockScan<uint64_t, kTileThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage shared;
    Scan(shared).ExclusiveSum(lengths, starts, sums);

    __shared__ alignas(kMaxAccessBytes) char staged[Tile::kSize * kMaxLength + kMaxAccessBytes];
    char* const target = column_bytes + first_byte;
    char* const text = staged + uintptr_t(target) % kMaxAccessBytes;
    int passed = 0;
#pragma unroll
    for (int i = 0; i < N; passed += field(sums, i), ++i) {
      if (!tile.has(i)) break;
      const int start = passed + field(starts, i);
      print(values[i], field(lengths, i), text + start);
      if (tile.position(i) > 0) store_streaming(offsets + tile.position(i), first_byte + start);
    }
    __syncthreads();
    copy_out(text, target, end_byte - first_byte);
  }
};

}  // namespace

extern "C" cudaError_t serrate_measure_decimals(const ColumnsArgs<ColumnTotal>& args,
                                                cudaStream_t stream) {
  const cudaError_t status = launch_listed<Measure>(args, stream);
  return status == cudaSuccess ? launch_listed<Accumulate>(args, stream) : status;
}

// A column's parameter points to its output bytes, which are as many as were measured.
extern "C" cudaError_t serrate_print_decimals(const ColumnsArgs<char*>& args, cudaStream_t stream) {
  return launch_listed<Print>(args, stream);
}

}  // namespace serrate::features
