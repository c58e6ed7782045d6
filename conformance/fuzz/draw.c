#include "draw.h"

#include <string.h>

enum { SEED_BYTES = 8 };

bool may_be_refused;

static enum { CALM, HOSTILE, VAST } mood;
static int32_t fields_per_spoil;
static bool is_large;  // enough for several threads; these take most of the time
static const uint8_t *next, *end;
static uint64_t background;

// SplitMix64
static uint64_t next_random(uint64_t *state) {
  uint64_t bits = *state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// The first bytes seed a random call, so that a short input makes a whole one. Each later byte
// changes one choice.
void start_drawing(const uint8_t *bytes, size_t count) {
  const size_t seed_bytes = (size_t)bq_min((int64_t)count, SEED_BYTES);
  background = 0;
  for (size_t i = 0; i < seed_bytes; i++) background |= (uint64_t)bytes[i] << 8 * i;
  next = bytes + seed_bytes;
  end = bytes + count;
  mood = ONE_OF(CALM, CALM, CALM, CALM, HOSTILE, HOSTILE, VAST, VAST);
  fields_per_spoil = mood == VAST ? 256 : (int32_t)ONE_OF(16, 64, 128);
  is_large = one_in(8);
  may_be_refused = false;
}

int32_t below(int32_t count) {
  const uint8_t byte = (uint8_t)next_random(&background) ^ (next < end ? *next++ : 0);
  return byte % count;
}

bool one_in(int32_t count) { return below(count) == 0; }

uint64_t any_bits(void) {
  uint64_t state = (uint64_t)below(256);
  state = state << 8 | (uint64_t)below(256);
  return next_random(&state);
}

static int64_t near_a_power_of_two(int32_t largest_exponent) {
  const int64_t power = INT64_C(1) << below(largest_exponent + 1);
  return power + ONE_OF(0, 0, 0, -1, 1, 16);
}

int64_t draw_length(void) {
  if (mood == VAST && !one_in(3)) {
    may_be_refused = true;
    if (one_in(2)) return near_a_power_of_two(43);
    return ONE_OF(0, 0, 1, BQ_MAX_MEMBER_SIZE, BQ_POSITION_LIMIT, BQ_MAX_ELEMENTS);
  }
  if (one_in(is_large ? 4 : 2)) return below(is_large ? 256 : 21);
  const int64_t multiple = is_large ? ONE_OF(96, 128, 128, 256, 384, 512) : ONE_OF(16, 16, 32, 64);
  return multiple + ONE_OF(0, 0, 0, 0, -1, 1, 8, 16);
}

bool spoils(void) {
  const bool spoiled = one_in(fields_per_spoil) && mood != CALM;
  may_be_refused |= spoiled;
  return spoiled;
}

static int64_t hostile(int64_t valid, int64_t largest, int32_t largest_exponent) {
  switch (below(4)) {
    case 0: return (int64_t)((uint64_t)valid + (uint64_t)ONE_OF(-1, 1, -8, 8));
    case 1: return below(24) - 2;
    case 2: return near_a_power_of_two(largest_exponent);
    default: return ONE_OF(0, -1, largest, -largest - 1);
  }
}

int32_t field32(int64_t valid) {
  return (int32_t)(spoils() ? hostile(valid, INT32_MAX, 30) : valid);
}

int64_t field64(int64_t valid) { return spoils() ? hostile(valid, INT64_MAX, 62) : valid; }

bool is_off_by_one(void) {
  const bool is_off = one_in(16) && mood == HOSTILE;
  may_be_refused |= is_off;
  return is_off;
}

int64_t size_field(int64_t bytes) { return field64(bytes - is_off_by_one()); }

const void *or_null(const void *valid) { return spoils() && one_in(2) ? NULL : valid; }

void fill_bytes(void *start, int64_t bytes) {
  uint64_t state = any_bits();
  // Integer sums overflow soonest when every element is at an end of its range.
  const uint64_t kept = one_in(4) ? (uint64_t)ONE_OF(0, 0x0001000100010001) : UINT64_MAX;
  const uint64_t flipped = 0x0001000100010001 * (uint64_t)ONE_OF(0x8000, 0x7FFF, 0x8888, 0xFFFF);
  for (int64_t at = 0; at < bytes; at += 8) {
    const uint64_t bits = (next_random(&state) & kept) ^ flipped;
    memcpy((char *)start + at, &bits, (size_t)bq_min(8, bytes - at));
  }
}

void fill_floats(void *start, int64_t bytes, int32_t dtype) {
  const int width = dtype == BQ_FLOAT32 ? 32 : 16, exponent_bits = dtype == BQ_FLOAT16 ? 5 : 8;
  const int mantissa_bits = width - 1 - exponent_bits;
  const uint32_t top = (1u << exponent_bits) - 1, sign = 1u << (width - 1);
  const uint32_t infinity = top << mantissa_bits;
  const uint32_t specials[] = {0, 0, 0, 1, infinity - 1, infinity, infinity + 1, sign - 1};
  const uint32_t least_exponent = one_in(4) ? (uint32_t)below(256) : top / 2 - 4;
  const uint32_t spread = (uint32_t)ONE_OF(0, 7, 7, 7, 7, top);
  // Short mantissas make ties.
  const uint32_t mantissa =
      ((1u << mantissa_bits) - 1) & (one_in(3) ? ~0u << (mantissa_bits - 4) : ~0u);
  const uint32_t specials_in_1024 = (uint32_t)ONE_OF(0, 0, 0, 1, 64, 1024);
  uint64_t state = any_bits();
  for (int64_t at = 0; at + width / 8 <= bytes; at += width / 8) {
    const uint64_t random = next_random(&state);
    const uint32_t low = (uint32_t)random, high = (uint32_t)(random >> 32);
    const uint32_t exponent = (least_exponent + (high & spread)) & top;
    const uint32_t magnitude = high >> 22 < specials_in_1024
                                   ? specials[high & 7]
                                   : exponent << mantissa_bits | (low & mantissa);
    const uint32_t bits = (low & sign) | magnitude;
    if (width == 32) {
      memcpy((char *)start + at, &bits, 4);
    } else {
      memcpy((char *)start + at, &bits, 2);
    }
  }
}

int64_t times(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(bq_max(a, 0), bq_max(b, 0), &product) ? INT64_MAX : product;
}

int64_t plus(int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(bq_max(a, 0), bq_max(b, 0), &sum) ? INT64_MAX : sum;
}
