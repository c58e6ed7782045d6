// Reads a bq_plan from the caller, and writes one back.
#include "gpu/plan/fields.h"

bq_status bq_read_plan(const bq_call *call) {
  const bq_plan *wanted = call->wanted_plan;
  bq_resolved_plan *resolved = call->plan;
  *resolved = (bq_resolved_plan){.plan.size = sizeof(bq_plan), .access = {BQ_ACCESS_NONE}};
  if (!wanted) return BQ_OK;
  bq_plan *plan = &resolved->plan;
  BQ_TRY(bq_read_struct("plan", wanted, plan, sizeof *plan, BQ_SIZE_THROUGH(bq_plan, tma_store)));
  plan->size = sizeof *plan;
  BQ_TRY(bq_require_range("plan.kernel", plan->kernel, 0, BQ_PLAN_RESIDENT));
  BQ_TRY(bq_require_range("plan.tma_load", plan->tma_load, 0, BQ_SWITCH_ON));
  return bq_require_range("plan.tma_store", plan->tma_store, 0, BQ_SWITCH_ON);
}

bq_status bq_report_plan(const bq_call *call) {
  const bq_resolved_plan *resolved = call->plan;
  const bq_plan *plan = &resolved->plan;
  if (!call->context.planned) return BQ_OK;
  return bq_write_struct("context->planned", call->context.planned, plan, sizeof *plan,
                         BQ_SIZE_THROUGH(bq_plan, tma_store));
}
