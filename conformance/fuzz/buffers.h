// The memory of one input. It is all given back by release_buffers.
#pragma once

#include "draw.h"

typedef enum role { INPUT, OUTPUT, WORKSPACE } role;

typedef struct buffer {
  uint8_t *start;
  int64_t bytes;
  role role;
} buffer;

enum { MOST_BUFFERS = 48 };

extern buffer buffers[MOST_BUFFERS];
extern int buffer_count;
// A buffer was too large to exist. Its address is unmapped, so the call can only be planned.
extern bool has_phantom;
// An output was put inside another buffer.
extern bool has_alias;

// Exactly this many bytes: up against a guard page on one side, or at an odd address, and with all
// else poisoned for ASan. If it is spoiled, it is null or lies in an earlier buffer.
void *place(int64_t bytes, role role);
void *place_aligned(int64_t bytes, role role, int32_t alignment);

// Inputs, with their contents.
void *place_bytes(int64_t bytes);
void *place_floats(int64_t bytes, int32_t dtype);

// Whether the result of `place` can be read and written.
bool is_real(const void *start);

// For the checks' own use.
void *filled_with(uint8_t byte, int64_t bytes);
void *copy_of(const void *start, int64_t bytes);

// A copy of a struct that begins with its size, in exactly the bytes that it then declares. If it
// is spoiled, those are too few, or more, as a later version would have.
void *seal(const void *fields, size_t size);
#define SEALED(fields) seal(&(fields), sizeof(fields))

void release_buffers(void);
