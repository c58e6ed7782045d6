#include "gpu/casts/quantize/tiles.cuh"

template bq_status bq::launch_quantize_tiles<BQ_FLOAT32>(const bq_context &, const TileArguments &);
