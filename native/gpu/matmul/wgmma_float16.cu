#include "gpu/matmul/wgmma.cuh"

template bq_status bq::launch_wgmma<BQ_FLOAT16>(const bq_context &, const bq_matmul_launch &,
                                                const WgmmaProduct &);
