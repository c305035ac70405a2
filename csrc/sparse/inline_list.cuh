// A list with one item for each tensor of a call. A short list is passed inside the kernel's
// parameter, which must be a __grid_constant__. A longer one is uploaded first.
#pragma once

#include <cstdint>

namespace serrate::sparse {

constexpr int kInlineWords = 448;  // [rust]

template <class Item>
struct InlineList {      // [rust: private]
  const Item* uploaded;  // If this is null, the items are in `words`.
  int64_t size;
  int64_t words[kInlineWords];  // [rust: MaybeUninit<[i64; INLINE_WORDS]>]

  __device__ const Item& operator[](int64_t index) const {
    return (uploaded ? uploaded : reinterpret_cast<const Item*>(words))[index];
  }

  // Returns the last item whose member `start` is at most `value`. The starts must ascend.
  template <class Member>
  __device__ const Item& find(Member start, int64_t value) const {
    int32_t low = 0, high = size - 1;
    while (low < high) {
      const int32_t middle = (low + high + 1) >> 1;
      if ((*this)[middle].*start <= value) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return (*this)[low];
  }
};

}  // namespace serrate::sparse
