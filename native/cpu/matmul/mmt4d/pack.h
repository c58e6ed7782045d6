#pragma once

#include "core/dispatch.h"

bq_status bq_run_pack(const bq_kernel *kernel, const bq_context *context, const void *job);
bq_status bq_run_unpack(const bq_kernel *kernel, const bq_context *context, const void *job);
