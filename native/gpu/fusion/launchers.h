// The functions of the kernel table's rows for transposes and fused calls.
#pragma once

#include "core/dispatch.h"

namespace bq {

bq_status run_transpose(const bq_call *call);  // plain or fused
bq_status run_quantize_fused(const bq_call *call);

}  // namespace bq
