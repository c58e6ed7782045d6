// One output's step in float64, in which every operation is exact. It takes what the vector step of
// steps.h passes over: NaN, Inf, and exponents near the ends of float32's range.
#include <math.h>
#include <string.h>

#include "cpu/tensor_core/units.h"

enum { MAX_TERMS = 32 };

static double power_of_two(int32_t exponent) {
  const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Zeros and float32's subnormals have its least exponent.
static int32_t float32_exponent(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (int32_t)bq_max((int64_t)(bits >> 52 & 0x7FF) - 1023, -126);
}

// Returns input k's value, and adds its biased exponent to `exponent`.
BQ_INLINE double read_input(bq_step_inputs line, int32_t k, int32_t *exponent) {
  const uint16_t stored = (uint16_t)(line.exponent_pairs[k / 2 * line.stride] >> k % 2 * 16);
  const double value = line.values[k * line.stride];
  *exponent += stored & ~BQ_OUTSIZED;
  return stored & BQ_OUTSIZED ? value * BQ_OUTSIZED_FACTOR : value;
}

float bq_general_step(const bq_unit *unit, bq_step_inputs a, bq_step_inputs b, float accumulator) {
  if (isnan(accumulator)) return accumulator;
  double terms[MAX_TERMS], uncut_sum = accumulator;
  int32_t count = 0;
  int32_t exponent = accumulator == 0 ? unit->least_exponent : float32_exponent(accumulator);
  for (int32_t k = 0; k < unit->length; count++) {
    double term = 0;
    for (const int32_t end = k + unit->products_per_term; k < end; k++) {
      int32_t product_exponent = -BQ_PRODUCT_BIAS;
      const double a_value = read_input(a, k, &product_exponent);
      term += a_value * read_input(b, k, &product_exponent);
      exponent = (int32_t)bq_max(exponent, product_exponent);
    }
    terms[count] = term;
    uncut_sum += term;
  }
  // No finite terms overflow float64, so this is the NaN or Inf that the hardware gives.
  if (!isfinite(uncut_sum)) return (float)uncut_sum;

  // Conversion to an integer cuts toward zero, and leaves a zero without a sign.
  const double per_quantum = power_of_two(unit->aligned_bits - exponent);
  int64_t quanta = (int64_t)(accumulator * per_quantum);
  for (int32_t i = 0; i < count; i++) quanta += (int64_t)(terms[i] * per_quantum);
  const double sum = (double)quanta * power_of_two(exponent - unit->aligned_bits);

  const int32_t last_place = float32_exponent(sum) - unit->result_bits;
  return (float)((double)(int64_t)(sum * power_of_two(-last_place)) * power_of_two(last_place));
}
