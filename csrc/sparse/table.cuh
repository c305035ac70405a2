// A list with an item for each tensor of a call. It travels with the kernel's parameters, unless it
// is too long for them and was uploaded. The parameter must be a __grid_constant__.
#pragma once

#include <cstdint>

namespace serrate::sparse {

template <class Item>
struct Table {
  const Item* uploaded;  // or null
  int64_t size;
  int64_t words[448];

  __device__ const Item& operator[](int64_t index) const {
    return (uploaded ? uploaded : reinterpret_cast<const Item*>(words))[index];
  }

  // The last item whose member `start` is at most `value`. The starts ascend.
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

static_assert(sizeof(Table<int>) == 3600);

}  // namespace serrate::sparse
