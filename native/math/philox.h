// The random bytes of stochastic rounding. Include a lane vocabulary first.
#pragma once

#include "core/cast_job.h"

// The part of Philox's key and counter that is the same for one direction of one member.
// docs/numerics.md lays the counter out.
typedef struct bq_random {
  uint32_t key[2];
  uint32_t counter[2];  // words 2 and 3
  uint32_t first_run;
  uint32_t first_line;
} bq_random;

BQ_INLINE bq_random bq_random_of(const bq_options *options, uint64_t seed, uint64_t offset,
                                 int32_t direction, int64_t member) {
  const bool by_column = direction != BQ_ROW;
  const uint32_t high = (uint32_t)(offset >> 32 & 0xFFF) |
                        (uint32_t)(options->member + member) << 12 | (uint32_t)by_column << 31;
  const bq_random random = {
      {(uint32_t)seed, (uint32_t)(seed >> 32)},
      {(uint32_t)offset, high},
      (uint32_t)((uint64_t)(by_column ? options->origin_row : options->origin_col) / BQ_RUN),
      (uint32_t)(by_column ? options->origin_col : options->origin_row)};
  return random;
}

// The same with the options' own seed and offset, which may have to be read from memory.
BQ_INLINE bq_random bq_read_random(const bq_options *options, int32_t direction, int64_t member) {
  return bq_random_of(options, bq_seed(options), bq_offset(options), direction, member);
}

// Philox4x32-10 for one run of one line, both counted within x. Element j of the run takes byte
// j % 4, counted from the lowest, of words[j / 4].
BQ_INLINE void bq_random_words(const bq_random *random, bq_u32 line, bq_u32 run, bq_u32 words[4]) {
  words[0] = run + random->first_run;
  words[1] = line + random->first_line;
  words[2] = u32_splat(random->counter[0]);
  words[3] = u32_splat(random->counter[1]);
  BQ_UNROLL
  for (uint32_t round = 0; round < 10; round++) {
    bq_u32 high0, low0, high1, low1;
    u32_multiply_wide(words[0], 0xD2511F53u, &high0, &low0);
    u32_multiply_wide(words[2], 0xCD9E8D57u, &high1, &low1);
    words[0] = high1 ^ words[1] ^ (random->key[0] + round * 0x9E3779B9u);
    words[1] = low1;
    words[2] = high0 ^ words[3] ^ (random->key[1] + round * 0xBB67AE85u);
    words[3] = low0;
  }
}
