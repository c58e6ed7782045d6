#define _POSIX_C_SOURCE 200809L
#include "gpu/jit/nvrtc.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LIBRARY_NAME "libnvrtc.so."

// NVRTC's functions, which return zero on success. They are declared here so that the library
// builds without a CUDA toolkit.
typedef struct nvrtc {
  int (*create)(void **program, const char *source, const char *name, int headers,
                const char *const *texts, const char *const *names);
  int (*compile)(void *program, int count, const char *const *options);
  int (*log_size)(void *program, size_t *size);
  int (*log)(void *program, char *log);
  int (*code_size)(void *program, size_t *size);
  int (*code)(void *program, char *code);
  int (*destroy)(void **program);
  int (*get_version)(int *major, int *minor);
  int32_t version;
} nvrtc;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static nvrtc loaded;
static char package_directory[PATH_MAX];

enum { FIRST_WITH_NO_CACHE = 1209 };

bq_status bq_set_nvrtc_directory(const char *directory) {
  BQ_REQUIRE(directory && strlen(directory) < sizeof package_directory,
             "directory is null or too long; expected a path");
  pthread_mutex_lock(&lock);
  strcpy(package_directory, directory);
  pthread_mutex_unlock(&lock);
  return BQ_OK;
}

// Opens NVRTC, and then its library of built-ins from the same folder. NVRTC opens that by name
// alone, which fails off the loader's path unless it is open already.
static void *open_with_builtins(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  int (*version)(int *, int *) = NULL, major, minor;
  if (library) *(void **)&version = dlsym(library, "nvrtcVersion");
  const char *slash = strrchr(path, '/');
  if (slash && version && !version(&major, &minor)) {
    char builtins[PATH_MAX + 64];
    snprintf(builtins, sizeof builtins, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - path),
             path, major, minor);
    dlopen(builtins, RTLD_NOW);
  }
  return library;
}

static void *open_in(const char *root, const char *below, const char *name) {
  char path[PATH_MAX + 64];
  if (!root || !root[0]) return NULL;
  snprintf(path, sizeof path, "%s%s/%s", root, below, name);
  return open_with_builtins(path);
}

int32_t bq_newest_cuda_major(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  int (*get_version)(int *) = NULL, version = 0;
  if (driver) *(void **)&get_version = dlsym(driver, "cuDriverGetVersion");
  const bool is_known = get_version && !get_version(&version) && version;
  return is_known && version / 1000 < BQ_NEWEST_CUDA ? version / 1000 : BQ_NEWEST_CUDA;
}

static void *search(void) {
  void *library = NULL;
  for (int major = bq_newest_cuda_major(); !library && major >= BQ_OLDEST_CUDA; major--) {
    char name[32];
    snprintf(name, sizeof name, LIBRARY_NAME "%d", major);
    library = open_in(package_directory, "", name);
    if (!library) library = open_in(getenv("CUDA_HOME"), "/lib64", name);
    if (!library) library = open_with_builtins(name);
    if (!library) library = open_in("/usr/local/cuda", "/lib64", name);
  }
  return library;
}

static const char *chosen_path(void) {
  const char *path = getenv("BLOCKQUANT_NVRTC");
  return path && path[0] ? path : NULL;
}

static bq_status load(void) {
  if (loaded.create) return BQ_OK;
  const char *chosen = chosen_path();
  void *library = chosen ? open_with_builtins(chosen) : search();
  nvrtc found;
  int major, minor;
#define FIND(field, name) (*(void **)&found.field = dlsym(library, name))
  if (library && FIND(create, "nvrtcCreateProgram") && FIND(compile, "nvrtcCompileProgram") &&
      FIND(log_size, "nvrtcGetProgramLogSize") && FIND(log, "nvrtcGetProgramLog") &&
      FIND(code_size, "nvrtcGetCUBINSize") && FIND(code, "nvrtcGetCUBIN") &&
      FIND(destroy, "nvrtcDestroyProgram") && FIND(get_version, "nvrtcVersion") &&
      !found.get_version(&major, &minor)) {
    found.version = 100 * major + minor;
    loaded = found;
    return BQ_OK;
  }
#undef FIND
  return bq_fail(
      BQ_UNSUPPORTED,
      "a fused call on a GPU needs NVRTC, and %s%.150s could not be loaded; run `pip "
      "install %s`, install a CUDA toolkit, or set BLOCKQUANT_NVRTC to the library's path",
      chosen ? "BLOCKQUANT_NVRTC=" : "", chosen ? chosen : "libnvrtc.so",
      bq_newest_cuda_major() > 12 ? "'nvidia-cuda-nvrtc==13.*'" : "nvidia-cuda-nvrtc-cu12");
}

int32_t bq_chosen_nvrtc_version(void) {
  pthread_mutex_lock(&lock);
  const int32_t version = chosen_path() && load() == BQ_OK ? loaded.version : 0;
  pthread_mutex_unlock(&lock);
  return version;
}

static bq_status refuse(void *program, int error, int32_t capability) {
  size_t size = 0;
  char *log = program && !loaded.log_size(program, &size) ? calloc(size + 1, 1) : NULL;
  if (log) loaded.log(program, log);
  const bq_status status = bq_fail(BQ_UNSUPPORTED, "NVRTC failed for sm_%d with error %d: %s",
                                   capability, error, log ? log : "");
  free(log);
  return status;
}

bq_status bq_nvrtc_compile(const char *source, int32_t capability, bq_bytes *code,
                           int32_t *version) {
  pthread_mutex_lock(&lock);
  const bq_status found = load();
  pthread_mutex_unlock(&lock);
  BQ_TRY(found);
  *version = loaded.version;

  const int count = bq_embedded_count;
  const char *names[count], *texts[count], *at = (const char *)bq_embedded_sources;
  for (int i = 0; i < count; i++) {
    names[i] = at;
    texts[i] = names[i] + strlen(names[i]) + 1;
    at = texts[i] + strlen(texts[i]) + 1;
  }
  // Blackwell's conversion instructions exist only in its "a" targets.
  char target[40];
  snprintf(target, sizeof target, "--gpu-architecture=sm_%d%s", capability,
           capability >= 100 ? "a" : "");
  // Newer versions would otherwise keep a cache of their own, and older ones reject the option.
  const char *const options[] = {target, BQ_NVRTC_OPTIONS, "--no-cache"};
  const int option_count = BQ_COUNT(options) - (loaded.version < FIRST_WITH_NO_CACHE);

  void *program = NULL;
  *code = (bq_bytes){0};
  int error = loaded.create(&program, source, "fused.cu", count, texts, names);
  if (!error) error = loaded.compile(program, option_count, options);
  if (!error) error = loaded.code_size(program, &code->size);
  if (!error) error = (code->data = malloc(code->size)) ? loaded.code(program, code->data) : -1;
  const bq_status status = error ? refuse(program, error, capability) : BQ_OK;
  if (error) {
    free(code->data);
    *code = (bq_bytes){0};
  }
  if (program) loaded.destroy(&program);
  return status;
}
