// For LD_PRELOAD: fails one allocation, counting every tensor and every other large block.

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);
void* __libc_realloc(void* block, size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);

// The allocation that takes this from 1 to 0 fails.
long allocations_until_failure = 0;
// Nobody survives the failure of a small one: not Python, C++ or Rust.
size_t smallest_failing_block = 0;

static bool is_due(void) { return allocations_until_failure > 0 && --allocations_until_failure == 0; }

static bool fails(size_t bytes) { return bytes >= smallest_failing_block && is_due(); }

void* malloc(size_t bytes) { return fails(bytes) ? NULL : __libc_malloc(bytes); }

void* calloc(size_t count, size_t bytes) {
  return fails(count * bytes) ? NULL : __libc_calloc(count, bytes);
}

void* realloc(void* block, size_t bytes) {
  return fails(bytes) ? NULL : __libc_realloc(block, bytes);
}

// PyTorch allocates tensors with this.
int posix_memalign(void** block, size_t alignment, size_t bytes) {
  *block = is_due() ? NULL : __libc_memalign(alignment, bytes);
  return *block ? 0 : ENOMEM;
}
