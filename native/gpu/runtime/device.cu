#include <cudaTypedefs.h>
#include <stdio.h>

#include <atomic>
#include <mutex>

#include "gpu/runtime/device.h"

namespace bq {
namespace {

// Its attributes tell whether the library holds code for a card, and for which architecture.
__global__ void probe() {}

// The runtime fetches driver functions, so the library loads on a machine with no driver.
struct Driver {
  char failure[200] = "";
  int devices = 0;
  PFN_cuCtxGetCurrent_v4000 get_context = nullptr;
  PFN_cuCtxSetCurrent_v4000 set_context = nullptr;
  PFN_cuTensorMapEncodeTiled_v12000 encode_map = nullptr;

  Driver() {
    cudaError_t error = cudaGetDeviceCount(&devices);
    if (!error) error = fetch("cuCtxGetCurrent", &get_context);
    if (!error) error = fetch("cuCtxSetCurrent", &set_context);
    if (!error) error = fetch("cuTensorMapEncodeTiled", &encode_map);
    if (error) {
      snprintf(failure, sizeof failure, "no usable NVIDIA driver or GPU (%s)",
               cudaGetErrorString(error));
    }
  }

  template <class Function>
  static cudaError_t fetch(const char *name, Function *function) {
    void **address = reinterpret_cast<void **>(function);
#if CUDART_VERSION >= 12050
    const cudaError_t error =
        cudaGetDriverEntryPointByVersion(name, address, 12000, cudaEnableDefault);
#else
    const cudaError_t error = cudaGetDriverEntryPoint(name, address, cudaEnableDefault);
#endif
    return error || *address ? error : cudaErrorInsufficientDriver;
  }
};

const Driver &driver() {
  static const Driver instance;
  return instance;
}

// Makes a device current, then puts back the thread's context or lack of one. Setting the old
// device instead would create a context on a card that the caller may never use.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    int current = -1;
    driver().get_context(&previous_);
    switched_ = !previous_ || cudaGetDevice(&current) || current != device;
    if (switched_) error = cudaSetDevice(device);
  }
  ~DeviceGuard() {
    if (switched_) driver().set_context(previous_);
  }

  cudaError_t error = cudaSuccess;

 private:
  CUcontext previous_ = nullptr;
  bool switched_;
};

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  cudaDeviceGetAttribute(&value, which, device);
  return value;
}

struct CardQuery {
  std::atomic<bool> done;
  Card card;
  char reason[200];
};

// Returns whether the answer is final. Running out of memory, say, may pass.
bool query_card(int device, CardQuery &query) {
  const int capability = attribute(cudaDevAttrComputeCapabilityMajor, device) * 10 +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  const DeviceGuard scope(device);
  cudaFuncAttributes code = {};
  const cudaError_t error = scope.error ? scope.error : cudaFuncGetAttributes(&code, probe);
  const bool lacks_code =
      error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
  if (capability < 80) {
    snprintf(query.reason, sizeof query.reason, "the card is sm_%d; the kernels need sm_80",
             capability);
  } else if (lacks_code) {
    snprintf(query.reason, sizeof query.reason,
             "the library has no code for this card; build it with CUDA_ARCHS=%d", capability);
  } else if (error) {
    snprintf(query.reason, sizeof query.reason, "%s", cudaGetErrorString(error));
  }
  query.card = {error ? query.reason : nullptr,
                code.ptxVersion >= 90,
                capability,
                attribute(cudaDevAttrMultiProcessorCount, device),
                attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
  return !error || lacks_code;
}

bq_status check_buffer(const bq_buffer &buffer, const bq_context &context) {
  BQ_REQUIRE(is_aligned(buffer.start, 0, buffer.alignment),
             "%s is at %p; on a GPU its address and pitch must be multiples of %d", buffer.name,
             buffer.start, buffer.alignment);
  cudaPointerAttributes memory = {};
  BQ_TRY(check_cuda(cudaPointerGetAttributes(&memory, buffer.start), "looking up a pointer"));
  if (memory.type == cudaMemoryTypeUnregistered) {
    // Memory that a graph allocates does not exist while the graph is being captured.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream_of(context), &capture);
    BQ_REQUIRE(capture == cudaStreamCaptureStatusActive,
               "%s is in host memory; expected memory on CUDA device %d", buffer.name,
               context.device);
  }
  BQ_REQUIRE(memory.type != cudaMemoryTypeDevice || memory.device == context.device,
             "%s is on CUDA device %d; expected device %d", buffer.name, memory.device,
             context.device);
  return BQ_OK;
}

}  // namespace

const Card &card(int device) {
  static CardQuery queries[kMaxDevices];
  static std::mutex lock;
  CardQuery &query = queries[device];
  if (!query.done.load(std::memory_order_acquire)) {
    const std::lock_guard<std::mutex> held(lock);
    if (!query.done) query.done = query_card(device, query);
  }
  return query.card;
}

const char *unsupported_reason(uint32_t needs, int32_t device) {
  if (driver().failure[0]) return driver().failure;
  if (device < 0 && cudaGetDevice(&device)) device = 0;
  if (device >= driver().devices || device >= kMaxDevices) return "there is no such CUDA device";
  const Card &found = card(device);
  if (found.unusable) return found.unusable;
  return needs & kNeedsTma && !found.has_tma ? "TMA needs a card and a build for sm_90 or later"
                                             : nullptr;
}

bq_status check_cuda(cudaError_t error, const char *action) {
  if (!error) return BQ_OK;
  return bq_fail(BQ_DEVICE_ERROR, "CUDA failed while %s: %s", action, cudaGetErrorString(error));
}

bq_status call_on_device(const bq_kernel *kernel, const bq_context *context, const void *job,
                         const bq_buffers *buffers) {
  const DeviceGuard scope(context->device);
  BQ_TRY(check_cuda(scope.error, "selecting the device"));
  for (int i = 0; i < buffers->count; i++) BQ_TRY(check_buffer(buffers->list[i], *context));
  return kernel->run(kernel, context, job);
}

bool make_tensor_map(CUtensorMap *map, const void *data, int element_bytes, int64_t rows,
                     int64_t cols, int64_t pitch, int box_rows, int box_bytes) {
  constexpr int64_t kMaxCoordinate = INT32_MAX - 256;
  if (!is_aligned(data, pitch, 16) || pitch >= int64_t{1} << 40 || bq_min(rows, cols) == 0 ||
      bq_max(rows, cols) > kMaxCoordinate) {
    return false;
  }
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const cuuint64_t sizes[] = {cuuint64_t(cols), cuuint64_t(rows)}, pitches[] = {cuuint64_t(pitch)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / element_bytes), cuuint32_t(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  return driver().encode_map(
             map, type, 2, const_cast<void *>(data), sizes, pitches, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bq_status make_tensor_map_5d(CUtensorMap *map, const void *data, const int64_t (&sizes)[5],
                             const int64_t (&pitches)[5], int box_rows) {
  constexpr CUtensorMapDataType kTypes[] = {
      CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT32,
      CU_TENSOR_MAP_DATA_TYPE_UINT64};
  const cuuint32_t box[] = {cuuint32_t(128 / pitches[0]), cuuint32_t(box_rows), 1, 1, 1},
                   steps[] = {1, 1, 1, 1, 1};
  const CUresult error =
      driver().encode_map(map, kTypes[__builtin_ctz(pitches[0])], 5, const_cast<void *>(data),
                          reinterpret_cast<const cuuint64_t *>(sizes),
                          reinterpret_cast<const cuuint64_t *>(pitches + 1), box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return error ? bq_fail(BQ_DEVICE_ERROR, "CUDA refused a tensor map with error %d", error) : BQ_OK;
}

bq_card describe_card(int device) {
  const Card &found = card(device);
  return {sizeof(bq_card), found.capability, found.has_tma, found.multiprocessors,
          found.shared_per_block};
}

}  // namespace bq

bq_status bq_describe_card(int32_t device, bq_card *card) {
  BQ_TRY(bq_require_range("device", device, 0, INT32_MAX));
  if (const char *reason = bq::unsupported_reason(0, device))
    return bq_fail(BQ_UNSUPPORTED, "there is no card to describe: %s", reason);
  const bq_card found = bq::describe_card(device);
  return bq_write_struct("card", card, &found, sizeof found,
                         BQ_SIZE_THROUGH(bq_card, shared_per_block));
}
