#include "gpu/matmul/skinny.cuh"

template bq_status bq::launch_skinny<BQ_FLOAT16>(const bq_context &, const bq_matmul_launch &,
                                                 const Product &);
