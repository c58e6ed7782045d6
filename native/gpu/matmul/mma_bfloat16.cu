#include "gpu/matmul/mma.cuh"

template bq_status bq::launch_mma<BQ_BFLOAT16>(const bq_context &, const bq_matmul_launch &,
                                               const Product &);
