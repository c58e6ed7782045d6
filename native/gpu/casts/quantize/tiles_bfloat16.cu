#include "gpu/casts/quantize/tiles.cuh"

template bq_status bq::launch_quantize_tiles<BQ_BFLOAT16>(const bq_context &,
                                                          const TileArguments &);
