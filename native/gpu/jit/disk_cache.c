// An entry is a header, the generated source and the machine code. It is written under a temporary
// name and renamed, so processes need no lock. An entry that is missing, damaged or of another
// version is compiled again, and a cache that cannot be written is ignored.
#define _POSIX_C_SOURCE 200809L
#include "gpu/jit/disk_cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT_VERSION = 1, MAX_ENTRY_BYTES = 1 << 26, LAST_MINOR = 15 };

typedef struct entry_header {
  char magic[8];
  uint32_t version;
  int32_t capability;
  uint64_t build;  // a hash of the embedded sources and of NVRTC's options
  uint64_t source_bytes;
  uint64_t code_hash;
} entry_header;

#define EMPTY_HASH UINT64_C(0xCBF29CE484222325)

// Continues an FNV-1a hash over more bytes.
static uint64_t hashed(uint64_t hash, const void *data, size_t size) {
  for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001B3;
  return hash;
}

static entry_header header_for(const char *source, int32_t capability) {
  static const char *const options[] = {BQ_NVRTC_OPTIONS};
  uint64_t build = hashed(EMPTY_HASH, bq_embedded_sources, bq_embedded_size);
  for (int i = 0; i < BQ_COUNT(options); i++) build = hashed(build, options[i], strlen(options[i]));
  return (entry_header){"bqcubin", FORMAT_VERSION, capability, build, strlen(source), 0};
}

// Makes the path of an entry. Returns false if the environment asks for no cache or names no place.
static bool locate(const entry_header *header, const char *source, int32_t nvrtc_version,
                   char path[PATH_MAX]) {
  const char *root = getenv("BLOCKQUANT_CACHE"), *below = "";
  if (!root) {
    root = getenv("XDG_CACHE_HOME");
    below = "/blockquant";
  }
  if (below[0] && !(root && root[0] == '/')) {
    root = getenv("HOME");
    below = "/.cache/blockquant";
  }
  if (!root || !root[0]) return false;
  const uint64_t key = hashed(header->build, source, header->source_bytes);
  return snprintf(path, PATH_MAX, "%s%s/v%d-sm%d-%016" PRIx64 "-nvrtc%d.kernel", root, below,
                  FORMAT_VERSION, header->capability, key, nvrtc_version) < PATH_MAX;
}

// Reads a file, unless another user wrote it or could have. An entry is code that this process will
// run.
static bq_bytes read_own_file(const char *path) {
  bq_bytes bytes = {0};
  struct stat about;
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return bytes;
  if (!fstat(file, &about) && S_ISREG(about.st_mode) && about.st_size <= MAX_ENTRY_BYTES &&
      (about.st_uid == geteuid() || about.st_uid == 0) && !(about.st_mode & (S_IWGRP | S_IWOTH))) {
    bytes.data = malloc(about.st_size + 1);
    if (bytes.data && read(file, bytes.data, about.st_size) == about.st_size) {
      bytes.size = about.st_size;
    }
  }
  close(file);
  return bytes;
}

static bool read_entry(const char *path, entry_header header, const char *source, bq_bytes *code) {
  const bq_bytes entry = read_own_file(path);
  const size_t start = sizeof header + header.source_bytes;
  if (entry.size > start) {
    header.code_hash = hashed(EMPTY_HASH, entry.data + start, entry.size - start);
    if (!memcmp(entry.data, &header, sizeof header) &&
        !memcmp(entry.data + sizeof header, source, header.source_bytes)) {
      *code = (bq_bytes){memmove(entry.data, entry.data + start, entry.size - start),
                         entry.size - start};
      return true;
    }
  }
  free(entry.data);
  return false;
}

static bool write_all(int file, const void *data, size_t size) {
  return write(file, data, size) == (ssize_t)size;
}

static void write_entry(char *path, entry_header header, const char *source, bq_bytes code) {
  for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(path, 0700);
  }
  char draft[PATH_MAX + 8];
  snprintf(draft, sizeof draft, "%s.XXXXXX", path);
  const int file = mkstemp(draft);
  if (file < 0) return;
  header.code_hash = hashed(EMPTY_HASH, code.data, code.size);
  const bool written = write_all(file, &header, sizeof header) &&
                       write_all(file, source, header.source_bytes) &&
                       write_all(file, code.data, code.size);
  if (close(file) || !written || rename(draft, path)) unlink(draft);
}

bq_status bq_cached_compile(const char *source, int32_t capability, bq_bytes *code) {
  const entry_header header = header_for(source, capability);
  char path[PATH_MAX];
  // Every version's code gives the same bytes. So unless the user chose one, any that the driver
  // loads will do, and a full cache needs no NVRTC.
  const int32_t chosen = bq_chosen_nvrtc_version(), oldest = chosen ? chosen : 100 * BQ_OLDEST_CUDA;
  int32_t version = chosen ? chosen : 100 * bq_newest_cuda_major() + LAST_MINOR;
  for (; version >= oldest; version -= version % 100 ? 1 : 100 - LAST_MINOR) {
    if (locate(&header, source, version, path) && read_entry(path, header, source, code))
      return BQ_OK;
  }
  BQ_TRY(bq_nvrtc_compile(source, capability, code, &version));
  if (locate(&header, source, version, path)) write_entry(path, header, source, *code);
  return BQ_OK;
}
