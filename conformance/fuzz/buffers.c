#define _DEFAULT_SOURCE
#include "buffers.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "trial.h"

// Each buffer has a slot of its own, between two guards that are whole pages on any system.
enum { LARGEST_BUFFER = 2 << 20, GUARD = 64 << 10, SLOT = LARGEST_BUFFER + GUARD };
// Phantoms lie this far apart, above any mapped address.
#define PHANTOM_STEP ((uintptr_t)1 << 58)

buffer buffers[MOST_BUFFERS];
int buffer_count;
bool has_phantom, has_alias;

static uintptr_t phantom_count;
static void **allocations;
static size_t allocation_count, allocation_capacity;

static uint8_t *slot_at(int index) {
  static uint8_t *slots[MOST_BUFFERS];
  CHECK(index < MOST_BUFFERS);
  if (slots[index]) return slots[index];
  uint8_t *area = mmap(NULL, SLOT + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(area != MAP_FAILED && mprotect(area + GUARD, SLOT, PROT_READ | PROT_WRITE) == 0);
  __asan_poison_memory_region(area + GUARD, SLOT);
  return slots[index] = area + GUARD;
}

void *place_aligned(int64_t bytes, role role, int32_t alignment) {
  bytes = bq_max(bytes, 0);
  if (spoils()) {
    const buffer *other = &buffers[below(bq_max(buffer_count, 1))];
    if (role == INPUT || !buffer_count || other->bytes < bytes) return NULL;
    has_alias = true;
    return other->start + (one_in(2) ? other->bytes - bytes : 0);
  }
  const int64_t lead = ONE_OF(0, 0, 0, 0, 16, 64, 1, 2, 4, 8, 49) & -alignment;
  if (bytes > LARGEST_BUFFER) {
    has_phantom = true;
    may_be_refused |= bytes >= (int64_t)PHANTOM_STEP / 2;
    return (void *)(++phantom_count * PHANTOM_STEP + (uintptr_t)lead);
  }
  uint8_t *start = slot_at(buffer_count) + (one_in(2) ? lead : (SLOT - bytes) & -alignment);
  __asan_unpoison_memory_region(start, (size_t)bytes);
  memset(start, 0, (size_t)bytes);
  buffers[buffer_count++] = (buffer){start, bytes, role};
  return start;
}

void *place(int64_t bytes, role role) { return place_aligned(bytes, role, 1); }

bool is_real(const void *start) { return start && (uintptr_t)start < PHANTOM_STEP; }

void *place_bytes(int64_t bytes) {
  void *start = place(bytes, INPUT);
  if (is_real(start)) fill_bytes(start, bytes);
  return start;
}

void *place_floats(int64_t bytes, int32_t dtype) {
  void *start = place(bytes, INPUT);
  if (is_real(start)) fill_floats(start, bytes, dtype);
  return start;
}

void *filled_with(uint8_t byte, int64_t bytes) {
  if (allocation_count == allocation_capacity) {
    allocation_capacity = 2 * allocation_capacity + 64;
    allocations = realloc(allocations, allocation_capacity * sizeof *allocations);
  }
  return allocations[allocation_count++] = memset(malloc((size_t)bytes), byte, (size_t)bytes);
}

void *copy_of(const void *start, int64_t bytes) {
  void *copy = filled_with(0, bytes);
  return bytes ? memcpy(copy, start, (size_t)bytes) : copy;
}

void *seal(const void *fields, size_t size) {
  uint32_t declared = (uint32_t)field32((int64_t)size);
  // An older size that cuts off a field in use would make a valid call other than the one that was
  // drawn. Such a size becomes one that no struct can have.
  for (size_t at = declared; at < size; at++) {
    if (((const uint8_t *)fields)[at]) declared %= 8;
  }
  const int64_t bytes = bq_min(bq_max(declared, sizeof declared), 4096);
  uint8_t *copy = filled_with(declared > size && one_in(2), bytes);
  memcpy(copy, fields, (size_t)bq_min(bytes, (int64_t)size));
  return memcpy(copy, &declared, sizeof declared);
}

void release_buffers(void) {
  while (buffer_count) {
    const buffer *last = &buffers[--buffer_count];
    // ASan poisons only whole words of 8 bytes.
    const uintptr_t lead = (uintptr_t)last->start % 8;
    __asan_poison_memory_region(last->start - lead, (size_t)bq_round_up(last->bytes + lead, 8));
  }
  while (allocation_count) free(allocations[--allocation_count]);
  has_phantom = has_alias = false;
  phantom_count = 0;
}
