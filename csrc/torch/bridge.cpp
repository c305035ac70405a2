// The three things that PyTorch's C ABI asks of a kernel and only C++ can do.

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

// A kernel reports failure by throwing. Python sees a RuntimeError.
extern "C" [[noreturn]] void serrate_throw(const char* message, std::size_t length) {
  throw std::runtime_error(std::string(message, length));
}

// An optional argument arrives in a box from `new`, which the kernel must free.
extern "C" std::uint64_t serrate_take_optional(std::uint64_t* box) noexcept {
  const std::uint64_t value = *box;
  delete box;
  return value;
}

// An optional result leaves in such a box, which PyTorch frees.
extern "C" std::uint64_t* serrate_give_optional(std::uint64_t value) noexcept {
  return new std::uint64_t(value);
}
