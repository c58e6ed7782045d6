#include <cudaTypedefs.h>
#include <stdio.h>

#include <atomic>
#include <mutex>

#include "gpu/runtime/device.h"

namespace bq {
namespace {

// An empty kernel, whose attributes tell whether the library holds code for a card, and for which
// architecture.
__global__ void probe() {}

// The driver's state, which is looked up once. `failure` is empty if the driver works.
struct Driver {
  char failure[200] = "";
  int devices = 0;
  PFN_cuCtxGetCurrent_v4000 get_context = nullptr;
  PFN_cuCtxSetCurrent_v4000 set_context = nullptr;

  Driver() {
    cudaError_t error = cudaGetDeviceCount(&devices);
    if (!error)
      error = find_driver_function("cuCtxGetCurrent", reinterpret_cast<void **>(&get_context));
    if (!error)
      error = find_driver_function("cuCtxSetCurrent", reinterpret_cast<void **>(&set_context));
    if (error) {
      snprintf(failure, sizeof failure, "no usable NVIDIA driver or GPU (%s)",
               cudaGetErrorString(error));
    }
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

// Fills in a card's description. Returns whether the answer is final, since a failure such as
// running out of memory may pass.
bool query_card(int device, CardQuery &query) {
  const int capability = attribute(cudaDevAttrComputeCapabilityMajor, device) * 10 +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  const DeviceGuard guard(device);
  cudaFuncAttributes code = {};
  const cudaError_t error = guard.error ? guard.error : cudaFuncGetAttributes(&code, probe);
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
  if (needs & kNeedsHopper && !(found.has_tma && found.capability == 90))
    return "this kernel needs a card and a build for sm_90";
  return needs & kNeedsTma && !found.has_tma ? "TMA needs a card and a build for sm_90 or later"
                                             : nullptr;
}

bq_status check_cuda(cudaError_t error, const char *action) {
  if (!error) return BQ_OK;
  return bq_fail(BQ_DEVICE_ERROR, "CUDA failed while %s: %s", action, cudaGetErrorString(error));
}

cudaError_t find_driver_function(const char *name, void **function) {
#if CUDART_VERSION >= 12050
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(name, function, cudaEnableDefault);
#endif
  return error || *function ? error : cudaErrorInsufficientDriver;
}

bq_status run_on_device(bq_call *call, const bq_buffers *buffers) {
  const DeviceGuard guard(call->context.device);
  BQ_TRY(check_cuda(guard.error, "selecting the device"));
  for (int i = 0; i < buffers->count; i++) BQ_TRY(check_buffer(buffers->list[i], call->context));
  return call->kernel->run(call);
}

bq_card describe_card(int32_t device) {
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
