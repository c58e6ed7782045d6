#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "gpu/jit/kernel_cache.h"

namespace bq {
namespace {

#if CUDART_VERSION >= 12080
bq_status load(int device, const bq_variant &variant, void **kernel) {
  bq_bytes code;
  BQ_TRY(bq_compile_variant(&variant, card(device).capability, &code));
  cudaLibrary_t library;
  cudaKernel_t found = nullptr;
  cudaFuncAttributes needs = {};
  cudaError_t error =
      cudaLibraryLoadData(&library, code.data, nullptr, nullptr, 0, nullptr, nullptr, 0);
  free(code.data);
  BQ_TRY(check_cuda(error, "loading a fused kernel"));
  error = cudaLibraryGetKernel(&found, library, "fused");
  if (!error) error = cudaFuncGetAttributes(&needs, found);
  const int most = card(device).shared_per_block - needs.sharedSizeBytes;
  if (!error)
    error = cudaFuncSetAttribute(found, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  if (error) cudaLibraryUnload(library);
  *kernel = found;
  return check_cuda(error, "loading a fused kernel");
}
#else
bq_status load(int, const bq_variant &, void **) {
  return bq_fail(BQ_UNSUPPORTED,
                 "fused calls on a GPU need a library built with CUDA 12.8 or later");
}
#endif

// Each entry has a lock of its own, so that compiling one kernel does not hold up calls of others.
struct Entry {
  std::mutex lock;
  void *kernel = nullptr;
};

Entry &entry_of(int device, const bq_variant &variant) {
  // Never destroyed, since other threads may call while the process exits.
  static auto *const entries = new std::map<std::string, Entry, std::less<>>[kMaxDevices];
  static std::mutex lock;
  const std::string_view key(reinterpret_cast<const char *>(&variant), bq_variant_bytes(&variant));
  const std::lock_guard<std::mutex> held(lock);
  const auto found = entries[device].find(key);
  return found != entries[device].end() ? found->second : entries[device][std::string(key)];
}

}  // namespace

bq_status load_kernel(int device, const bq_variant &variant, void **kernel) {
  Entry &entry = entry_of(device, variant);
  const std::lock_guard<std::mutex> held(entry.lock);
  if (!entry.kernel) {
    BQ_TRY(load(device, variant, kernel));
    entry.kernel = *kernel;
  }
  *kernel = entry.kernel;
  return BQ_OK;
}

}  // namespace bq
