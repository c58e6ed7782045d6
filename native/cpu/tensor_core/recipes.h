// What each tensor-core recipe makes of a product.
#pragma once

#include "core/product_jobs.h"
#include "cpu/tensor_core/strips.h"

typedef struct bq_summation {
  bq_unit_name unit;
  bq_reading reading;
  int64_t segment;  // the length along K of one chain, which is a whole number of strips
} bq_summation;

bool bq_has_tensor_core_recipe(const void *job);

// Refuses operands that the job's recipe cannot take.
bq_status bq_summation_of(const bq_matmul_job *job, bq_summation *summation);
