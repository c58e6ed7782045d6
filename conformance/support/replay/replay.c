// Makes the calls that arrive on standard input, in the library named by its argument. It lets
// tests drive a library built for another CPU; emulation.py is the other end.
//
// All numbers are 64-bit. A request is:
//   the function's name, in NAME_BYTES
//   the count of buffers, then for each its size, its address modulo ALIGNMENT, and its bytes
//   the count of pointers, then for each the buffer and offset where it lies, and where it points
// Buffer 0 holds the ARGUMENTS. The answer is the function's result, then each buffer's bytes.
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_BYTES = 64, ALIGNMENT = 64, ARGUMENTS = 9, MOST_BUFFERS = 64 };

// Integers and pointers travel in the same places, and a function ignores those it has not.
typedef int64_t (*function)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                            int64_t);

typedef struct buffer {
  void *allocation;
  char *start;
  size_t size;
} buffer;

static void require(int condition, const char *otherwise) {
  if (condition) return;
  fprintf(stderr, "replay: %s\n", otherwise);
  exit(1);
}

static void receive(void *to, size_t size) {
  require(fread(to, 1, size, stdin) == size, "the request is cut short");
}

static size_t receive_number(void) {
  uint64_t number;
  receive(&number, sizeof number);
  return number;
}

static buffer receive_buffer(void) {
  buffer made = {.size = receive_number()};
  const size_t lead = receive_number();
  require(posix_memalign(&made.allocation, ALIGNMENT, lead + made.size) == 0, "out of memory");
  made.start = (char *)made.allocation + lead;
  receive(made.start, made.size);
  return made;
}

static char *receive_place(const buffer *buffers, size_t count) {
  const size_t index = receive_number(), offset = receive_number();
  require(index < count && offset <= buffers[index].size, "a pointer is outside the buffers");
  return buffers[index].start + offset;
}

static void serve(function called) {
  buffer buffers[MOST_BUFFERS];
  const size_t count = receive_number();
  require(count >= 1 && count <= MOST_BUFFERS, "too few or too many buffers");
  for (size_t i = 0; i < count; i++) buffers[i] = receive_buffer();
  for (size_t pointers = receive_number(); pointers; pointers--) {
    char *slot = receive_place(buffers, count);
    const char *target = receive_place(buffers, count);
    memcpy(slot, &target, sizeof target);
  }
  int64_t a[ARGUMENTS];
  require(buffers[0].size == sizeof a, "the first buffer is not the arguments");
  memcpy(a, buffers[0].start, sizeof a);
  const int64_t result = called(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
  fwrite(&result, sizeof result, 1, stdout);
  for (size_t i = 0; i < count; i++) {
    fwrite(buffers[i].start, 1, buffers[i].size, stdout);
    free(buffers[i].allocation);
  }
  require(fflush(stdout) == 0, "the answer could not be written");
}

int main(int argc, char **argv) {
  require(argc == 2, "usage: replay LIBRARY");
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) require(0, dlerror());
  for (char name[NAME_BYTES + 1] = ""; fread(name, NAME_BYTES, 1, stdin) == 1;) {
    void *symbol = dlsym(library, name);
    if (!symbol) require(0, dlerror());
    serve((function)symbol);
  }
  return 0;
}
