// fused_string_mask gives 0.0 where a string equals one of its column's masks, and 1.0 elsewhere.
//
// Comparing strings is slow, and few match. So a block filters its strings, in three steps:
//   1. If no mask has a string's length, its bytes are not even read.
//   2. Its length and its last eight bytes hash to a slot. If a mask has that slot, the string is
//      a *candidate*. So is an *irregular* string: one at the tensor's edge, or with bad offsets.
//   3. A warp queues candidates until each lane has one, and compares them with the slot's masks.
// Masks such as "" and "null" match often, so a slot holds one short mask in full, and step 2
// decides for it. Memory limits the speed as long as candidates are rare.

#include "features/columns.cuh"
#include "features/mask_filter.cuh"

namespace serrate::features {

namespace {

// The number of strings that a thread loads at once.
constexpr int kBatch = 4;

// One warp's queue of candidates. All lanes of the warp must call each function.
class CandidateQueue {
 public:
  struct alignas(4) Candidate {
    uint16_t position, slot;
  };

  __device__ CandidateQueue() {
    __shared__ Candidate queues[kTileThreads / kWarpSize][(kBatch + 1) * kWarpSize];
    queue_ = queues[threadIdx.x / kWarpSize];
  }

  __device__ int size() const { return size_; }

  __device__ void push_if(bool is_candidate, Candidate candidate) {
    const uint32_t lanes = __ballot_sync(kWholeWarp, is_candidate);
    if (is_candidate) queue_[size_ + __popc(lanes & ((1u << lane()) - 1))] = candidate;
    size_ += __popc(lanes);
  }

  // Removes up to one candidate for each lane, and calls `use` with it.
  template <class Use>
  __device__ void pop(Use use) {
    __syncwarp();
    if (lane() < size_) use(queue_[size_ - 1 - lane()]);
    size_ = max(size_ - kWarpSize, 0);
    __syncwarp();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  Candidate* queue_;
  int size_ = 0;
};

struct StringMask {
  using Tile = features::Tile<8, 4>;  // On an H100, 4 and 16 strings took a tenth longer.

  __device__ static void run(const Tile& tile, const StringMasks& column) {
    __shared__ MaskFilter filter;
    filter.build(column);
    CandidateQueue candidates;
    const int per_thread = ceil_div(tile.size, kTileThreads);
#pragma unroll 1
    for (int first = 0; first < per_thread; first += kBatch) {
      if (column.strings.has_int64_offsets) {
        filter_batch<int64_t>(tile, first, column.strings.text, filter, candidates);
      } else {
        filter_batch<int32_t>(tile, first, column.strings.text, filter, candidates);
      }
      while (candidates.size() >= (first + kBatch < per_thread ? kWarpSize : 1)) {
        candidates.pop([&](CandidateQueue::Candidate candidate) {
          const OffsetPair offsets = column.strings.offsets(tile, candidate.position);
          if (filter.holds(column.strings.between(offsets), candidate.slot, column))
            tile.results<float>()[candidate.position] = 0;
        });
      }
    }
  }

  template <class Offset>
  __device__ static void filter_batch(const Tile& tile, int first, const Text& text,
                                      const MaskFilter& filter, CandidateQueue& candidates) {
    Offset starts[kBatch], ends[kBatch];
    const char* address = tile.input + uint32_t(tile.position(first)) * tile.stride_bytes;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, address += kTileThreads * tile.stride_bytes) {
      starts[i] = load_or_zeros<Offset>(tile.has(first + i), address);
      ends[i] = load_or_zeros<Offset>(tile.has(first + i), address + tile.stride_bytes);
    }

    uint32_t lengths[kBatch];
    bool is_irregular[kBatch], has_mask_length[kBatch];
    AlignedWords<1> tails[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t length = uint64_t(ends[i]) - uint64_t(starts[i]);
      const bool is_inside = starts[i] >= 0 && length <= UINT32_MAX && ends[i] >= 2 * kWordBytes &&
                             ends[i] <= text.size - kWordBytes;
      lengths[i] = length;
      is_irregular[i] = !is_inside && length > 0;
      has_mask_length[i] = filter.length_bits & MaskFilter::length_bit(length);
      tails[i] =
          text.fetch_inside<1>(is_inside && has_mask_length[i], uint64_t(ends[i]) - kWordBytes);
    }

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint64_t key = MaskFilter::key_of(tails[i].extract().at[0], lengths[i]);
      const uint32_t slot = MaskFilter::slot_of(key);
      const bool may_match = !is_irregular[i] && has_mask_length[i] && filter.ends[slot] > 0;
      const bool is_match = may_match && lengths[i] < kWordBytes && filter.short_keys[slot] == key;
      const int position = tile.position(first + i);
      if (position < tile.size)
        store_streaming(tile.results<float>() + position, is_match ? 0.0f : 1.0f);
      candidates.push_if(
          position < tile.size && (is_irregular[i] || may_match != is_match),
          {uint16_t(position), uint16_t(is_irregular[i] ? MaskFilter::kAnySlot : slot)});
    }
  }
};

}  // namespace

extern "C" cudaError_t serrate_string_mask(const ColumnsArgs<StringMasks>& args,
                                           cudaStream_t stream) {
  return launch_columns<StringMask>(args, stream);
}

}  // namespace serrate::features
