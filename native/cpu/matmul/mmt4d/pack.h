#pragma once

#include "core/dispatch.h"

bq_status bq_run_pack(const bq_call *call);
bq_status bq_run_unpack(const bq_call *call);
