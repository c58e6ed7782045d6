// What holds for a call of any operation.
#pragma once

#include <string.h>

#include "buffers.h"

_Noreturn void fail(const char *file, int line, const char *condition);
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define CHECK_SAME(got, want, bytes) CHECK((bytes) == 0 || !memcmp(got, want, (size_t)(bytes)))

// What outputs hold where a call has not written, and what the checks' own outputs start as.
enum { POISON = 0xA5, OTHER_POISON = 0x3C };

bool is_poison(const void *start, int64_t bytes);

// Whether a call succeeded. If not, it must have had cause, and have left a new message.
#define ACCEPTED(call) (forget_message(), is_accepted(call))
void forget_message(void);
bool is_accepted(bq_status status);

typedef struct trial {
  const char *op;
  bq_status (*call)(void *operands, const bq_context *context, const bq_plan *plan);
  void *operands;
  bool takes_plan;
  bool leaves_bytes;  // some bytes of its outputs may stay as they were
  bool prepares;
  bool is_noop;
  bool is_too_slow;
  int32_t least_card_bytes;  // a card with less shared memory may refuse it
} trial;

// Plans the call for a card, or else runs it on each kernel of its op. Those must agree, whatever
// the thread count and whatever the outputs and workspace held before, and change no input. A
// refusal must write nothing. Returns whether the outputs now hold a result to check.
bool run_trial(trial trial);

// Prints what became of the trials. A long run fails if it did not reach some kernel.
void report_trials(void);
