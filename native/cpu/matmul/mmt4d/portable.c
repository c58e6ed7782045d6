// mmt4d for any tile, an element at a time.
#include <string.h>

#include "cpu/matmul/mmt4d/mmt4d.h"

BQ_INLINE int32_t element_at(const uint8_t *array, int64_t index, int bits, bool is_signed) {
  if (bits == 8) return (int8_t)array[index];
  if (bits == 16) {
    int16_t value;
    memcpy(&value, array + 2 * index, sizeof value);
    return value;
  }
  const int32_t code = array[index >> 1] >> 4 * (index & 1) & 15;
  return is_signed ? (code ^ 8) - 8 : code;
}

BQ_INLINE void any_tile(int32_t types, const bq_mmt4d_job *job, int64_t index) {
  const bq_mmt4d_shape s = job->shape;
  const int64_t lhs_tile = index / s.n1, rhs_tile = lhs_tile / s.m1 * s.n1 + index % s.n1;
  for (int64_t a = 0; a < s.m0; a++) {
    for (int64_t b = 0; b < s.n0; b++) {
      const int64_t at = ((index * s.m0 + a) * s.n0 + b) * 4;
      uint32_t total = 0;
      if (job->acc) memcpy(&total, job->acc + at, sizeof total);
      for (int64_t k = 0; k < s.k1; k++) {
        const int64_t left = ((lhs_tile * s.k1 + k) * s.m0 + a) * s.k0;
        const int64_t right = ((rhs_tile * s.k1 + k) * s.n0 + b) * s.k0;
        for (int64_t c = 0; c < s.k0; c++) {
          total +=
              (uint32_t)(element_at(job->lhs, left + c, bq_lhs_bits(types), true) *
                         element_at(job->rhs, right + c, bq_rhs_bits(types), types != BQ_S16U4));
        }
      }
      memcpy(job->out + at, &total, sizeof total);
    }
  }
}

static void run_any_tile(void *shared, int64_t index) {
  const bq_mmt4d_job *job = shared;
  switch (job->shape.types) {
    case BQ_S16U4: any_tile(BQ_S16U4, job, index); break;
    case BQ_S16S4: any_tile(BQ_S16S4, job, index); break;
    case BQ_S16S16: any_tile(BQ_S16S16, job, index); break;
    case BQ_S8S8: any_tile(BQ_S8S8, job, index); break;
    default: any_tile(BQ_S8S4, job, index);
  }
}

bq_status bq_run_mmt4d_portable(const bq_call *call) {
  const bq_mmt4d_shape *s = &((const bq_mmt4d_job *)call->job)->shape;
  if (bq_mmt4d_is_empty(s)) return BQ_OK;
  bq_parallel_for(bq_mmt4d_threads(&call->context, s), s->batch * s->m1 * s->n1, run_any_tile,
                  (void *)call->job);
  return BQ_OK;
}
