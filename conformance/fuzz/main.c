// A libFuzzer target for the C ABI: every input gets a status or the right bytes. `make fuzz`
// builds and runs it.
#define _POSIX_C_SOURCE 200809L
#include <stdlib.h>

#include "targets.h"

// The calls that take no operands.
static void fuzz_queries(void) {
  const bq_kernel_info info = {0};
  const bq_recipe recipe = {0};
  (void)ACCEPTED(bq_kernel_at(field32(below(bq_kernel_count())), SEALED(info)));
  char *text = filled_with(0, 1000);
  fill_bytes(text, 999);
  const char *name = spoils() ? text : bq_recipe_name_at(field32(below(16)));
  if (name) (void)ACCEPTED(bq_recipe_named(name, SEALED(recipe)));
  const int32_t threads = field32(1 + below(4));
  if (ACCEPTED(bq_set_threads(threads))) CHECK(!threads || bq_get_threads() == threads);
  bq_set_threads(1);
  (void)ACCEPTED(bq_set_pool(field32(BQ_POOL_OWN)));
  const int64_t members = field64(draw_length());
  CHECK((bq_workspace_size(members) >= 0) == (members >= 0 && members <= BQ_MAX_MEMBERS));
}

// Those with the most paths are listed more than once.
static void (*const targets[])(void) = {fuzz_quantize,
                                        fuzz_quantize,
                                        fuzz_quantize,
                                        fuzz_dequantize,
                                        fuzz_dequantize,
                                        fuzz_fake_quantize,
                                        fuzz_amax,
                                        fuzz_convert_scales,
                                        fuzz_transpose,
                                        fuzz_transpose_fused,
                                        fuzz_transpose_fused,
                                        fuzz_quantize_fused,
                                        fuzz_quantize_fused,
                                        fuzz_quantize_fused,
                                        fuzz_pack,
                                        fuzz_unpack,
                                        fuzz_mmt4d,
                                        fuzz_mmt4d,
                                        fuzz_quantize_int4,
                                        fuzz_dequantize_int4,
                                        fuzz_matmul_int4,
                                        fuzz_prepack,
                                        fuzz_unprepack,
                                        fuzz_matmul,
                                        fuzz_matmul,
                                        fuzz_matmul,
                                        fuzz_queries};

int LLVMFuzzerInitialize(int *count, char ***arguments) {
  // Preparing a call generates its source, and then finds no cache and no compiler.
  setenv("BLOCKQUANT_CACHE", "", 1);
  setenv("BLOCKQUANT_NVRTC", "/dev/null", 1);
  bq_set_threads(1);
  return atexit(report_trials);
}

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t count, size_t most);

// Half of the inputs are wholly new, so that the search does not stay near the first that it found.
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t count, size_t most, unsigned seed) {
  if (seed % 2 || most < sizeof seed) return LLVMFuzzerMutate(bytes, count, most);
  memcpy(bytes, &seed, sizeof seed);
  return sizeof seed;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
  start_drawing(bytes, count);
  targets[below(BQ_COUNT(targets))]();
  release_buffers();
  return 0;
}
