// The scale rules as data. docs/numerics.md defines each, and math/block_scale.h computes it.
#pragma once

#include "blockquant.h"

typedef enum bq_scale_format { BQ_SCALES_E8M0, BQ_SCALES_E4M3, BQ_SCALES_FLOAT32 } bq_scale_format;

// A row is a rule, the format of its scales, and where the rule comes from. Validation refuses a
// rule that has no row, and a row that has no arithmetic stops the build.
// clang-format off
#define BQ_SCALE_RULES(ROW) \
  ROW(BQ_SCALE_FLOOR,            BQ_SCALES_E8M0)    /* OCP MX v1.0, section 6.3 */ \
  ROW(BQ_SCALE_FLOOR_LOG,        BQ_SCALES_E8M0)    /* GGUF's MXFP4 */ \
  ROW(BQ_SCALE_CEIL,             BQ_SCALES_E8M0)    /* torchao's CEIL */ \
  ROW(BQ_SCALE_EVEN,             BQ_SCALES_E8M0)    /* torchao's EVEN */ \
  ROW(BQ_SCALE_EVEN1,            BQ_SCALES_E8M0)    /* compressed-tensors */ \
  ROW(BQ_SCALE_RFLOOR,           BQ_SCALES_E8M0)    /* Triton's reference, ROUND_DOWN */ \
  ROW(BQ_SCALE_RCEIL,            BQ_SCALES_E8M0)    /* Triton's reference, ROUND_UP */ \
  ROW(BQ_SCALE_RCEIL_LOG,        BQ_SCALES_E8M0)    /* ModelOpt, and torchao's RCEIL */ \
  ROW(BQ_SCALE_RCEIL_RECIPROCAL, BQ_SCALES_E8M0)    /* TransformerEngine's MXFP8 */ \
  ROW(BQ_SCALE_A_TIMES_GR,       BQ_SCALES_E4M3)    /* TransformerEngine's NVFP4 */ \
  ROW(BQ_SCALE_AR_TIMES_G,       BQ_SCALES_E4M3)    /* vLLM's reference */ \
  ROW(BQ_SCALE_RATIO_TIMES_G,    BQ_SCALES_E4M3)    /* nvFuser and compressed-tensors */ \
  ROW(BQ_SCALE_RATIO_OVER_D,     BQ_SCALES_E4M3)    /* torchao's NVFP4 */ \
  ROW(BQ_SCALE_A_OVER_MAX_D,     BQ_SCALES_E4M3)    /* ModelOpt's NVFP4 */ \
  ROW(BQ_SCALE_POWER_OF_TWO,     BQ_SCALES_FLOAT32) /* TransformerEngine's FP8 blocks */ \
  ROW(BQ_SCALE_FREE,             BQ_SCALES_FLOAT32) /* the same, with any float32 as a scale */
// clang-format on

// The set of the rules whose scales have each format, as a constant with a bit for each rule.
#define BQ_RULE_BIT(rule) (1ull << (rule))
#define BQ_BIT_IF_E8M0(rule, format) | (format == BQ_SCALES_E8M0 ? BQ_RULE_BIT(rule) : 0)
#define BQ_BIT_IF_E4M3(rule, format) | (format == BQ_SCALES_E4M3 ? BQ_RULE_BIT(rule) : 0)
#define BQ_BIT_IF_FLOAT32(rule, format) | (format == BQ_SCALES_FLOAT32 ? BQ_RULE_BIT(rule) : 0)
#define BQ_RULES_OF(format) (0 BQ_SCALE_RULES(BQ_BIT_IF_##format))
