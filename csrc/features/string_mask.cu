// fused_string_mask: 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.
//
// Comparing strings is dear, and few match. So a block sieves its strings, in three steps:
//   1. Where no mask has a string's length, its bytes are not even read.
//   2. Its length and its last eight bytes pick a slot. If a mask has that slot, it is a *suspect*.
//      So is whatever is awkward to read: a string at the tensor's edge, or with bad offsets.
//   3. A warp queues its suspects until each lane has one, and compares them with the slot's masks.
// Masks such as "" and "null" match often, so a slot holds one that short whole, and step 2
// decides. Memory limits the speed as long as suspects are rare.

#include "features/columns.cuh"
#include "features/sieve.cuh"

namespace serrate::features {

namespace {

// The strings whose loads a thread has in flight.
constexpr int kBatch = 4;

// One warp's. All of its lanes call each function.
class Suspects {
 public:
  struct alignas(4) Suspect {
    uint16_t position, slot;
  };

  __device__ Suspects() {
    __shared__ Suspect queues[kTileThreads / kWarpSize][(kBatch + 1) * kWarpSize];
    queue_ = queues[threadIdx.x / kWarpSize];
  }

  __device__ int size() const { return size_; }

  __device__ void push_if(bool is_suspect, Suspect suspect) {
    const uint32_t lanes = __ballot_sync(kWholeWarp, is_suspect);
    if (is_suspect) queue_[size_ + __popc(lanes & ((1u << lane()) - 1))] = suspect;
    size_ += __popc(lanes);
  }

  // Hands one to each lane, as far as they go.
  template <class Use>
  __device__ void pop(Use use) {
    __syncwarp();
    if (lane() < size_) use(queue_[size_ - 1 - lane()]);
    size_ = max(size_ - kWarpSize, 0);
    __syncwarp();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  Suspect* queue_;
  int size_ = 0;
};

struct StringMask {
  using Tile = features::Tile<8, 4>;  // on an H100, 4 and 16 strings took a tenth longer

  __device__ static void run(const Tile& tile, const StringMasks& column) {
    __shared__ Sieve sieve;
    sieve.build(column);
    Suspects suspects;
    const int per_thread = ceil_div(tile.size, kTileThreads);
#pragma unroll 1
    for (int first = 0; first < per_thread; first += kBatch) {
      if (column.strings.has_int64_offsets) {
        sift<int64_t>(tile, first, column.strings.text, sieve, suspects);
      } else {
        sift<int32_t>(tile, first, column.strings.text, sieve, suspects);
      }
      while (suspects.size() >= (first + kBatch < per_thread ? kWarpSize : 1)) {
        suspects.pop([&](Suspects::Suspect suspect) {
          const Span offsets = column.strings.offsets(tile, suspect.position);
          if (sieve.holds(column.strings.between(offsets), suspect.slot, column))
            tile.results<float>()[suspect.position] = 0;
        });
      }
    }
  }

  template <class Offset>
  __device__ static void sift(const Tile& tile, int first, const Text& text, const Sieve& sieve,
                              Suspects& suspects) {
    Offset starts[kBatch], ends[kBatch];
    const char* address = tile.input + uint32_t(tile.position(first)) * tile.stride_bytes;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, address += kTileThreads * tile.stride_bytes) {
      starts[i] = load_or_zeros<Offset>(tile.has(first + i), address);
      ends[i] = load_or_zeros<Offset>(tile.has(first + i), address + tile.stride_bytes);
    }

    uint32_t lengths[kBatch];
    bool is_awkward[kBatch], has_a_masks_length[kBatch];
    Fetched<1> tails[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t length = uint64_t(ends[i]) - uint64_t(starts[i]);
      const bool is_inside = starts[i] >= 0 && length <= UINT32_MAX && ends[i] >= 2 * kWordBytes &&
                             ends[i] <= text.size - kWordBytes;
      lengths[i] = length;
      is_awkward[i] = !is_inside && length > 0;
      has_a_masks_length[i] = sieve.length_bits & Sieve::length_bit(length);
      tails[i] =
          text.fetch_inside<1>(is_inside && has_a_masks_length[i], uint64_t(ends[i]) - kWordBytes);
    }

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t key = Sieve::key_of(tails[i].cut().at[0], lengths[i]);
      const uint32_t slot = Sieve::slot_of(key);
      const bool may_match = !is_awkward[i] && has_a_masks_length[i] && sieve.ends[slot] > 0;
      const bool is_match = may_match && lengths[i] < kWordBytes && sieve.short_keys[slot] == key;
      const int position = tile.position(first + i);
      if (position < tile.size)
        store_streaming(tile.results<float>() + position, is_match ? 0.0f : 1.0f);
      suspects.push_if(position < tile.size && (is_awkward[i] || may_match != is_match),
                       {uint16_t(position), uint16_t(is_awkward[i] ? Sieve::kAnySlot : slot)});
    }
  }
};

}  // namespace

extern "C" cudaError_t serrate_string_mask(const ColumnsArgs<StringMasks>& args,
                                           cudaStream_t stream) {
  return launch_columns<StringMask>(args, stream);
}

}  // namespace serrate::features
