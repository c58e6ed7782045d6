#include <cudaTypedefs.h>

#include "gpu/runtime/tensor_map.h"

namespace bq {
namespace {

PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void *function = nullptr;
  find_driver_function("cuTensorMapEncodeTiled", &function);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

bq_status encode(CUtensorMap *map, const void *data, int rank, const int64_t *sizes,
                 const int64_t *pitches, int box_rows, int box_bytes, bool is_swizzled = true) {
  static const auto encode_tiled = find_encoder();
  if (!encode_tiled) return bq_fail(BQ_DEVICE_ERROR, "the driver lacks cuTensorMapEncodeTiled");
  constexpr CUtensorMapDataType kTypes[] = {
      CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT32,
      CU_TENSOR_MAP_DATA_TYPE_UINT64};
  const CUtensorMapSwizzle swizzle = !is_swizzled      ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : box_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_128B;
  const cuuint32_t box[] = {cuuint32_t(box_bytes / pitches[0]), cuuint32_t(box_rows), 1, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult error = encode_tiled(
      map, kTypes[__builtin_ctz(pitches[0])], rank, const_cast<void *>(data),
      reinterpret_cast<const cuuint64_t *>(sizes),
      reinterpret_cast<const cuuint64_t *>(pitches + 1), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return error ? bq_fail(BQ_DEVICE_ERROR, "CUDA refused a tensor map with error %d", error) : BQ_OK;
}

}  // namespace

bq_status make_tensor_map(CUtensorMap *map, const void *data, int element_bytes, int64_t rows,
                          int64_t cols, int64_t pitch, int box_rows, int box_bytes) {
  const int64_t sizes[] = {cols, rows}, pitches[] = {element_bytes, pitch};
  return encode(map, data, 2, sizes, pitches, box_rows, box_bytes);
}

bq_status make_unswizzled_tensor_map(CUtensorMap *map, const void *data, int64_t rows,
                                     int64_t pitch, int box_rows, int box_bytes) {
  const int64_t sizes[] = {pitch / 8, rows}, pitches[] = {8, pitch};
  return encode(map, data, 2, sizes, pitches, box_rows, box_bytes, false);
}

bq_status make_tensor_map_5d(CUtensorMap *map, const void *data, const int64_t (&sizes)[5],
                             const int64_t (&pitches)[5], int box_rows) {
  return encode(map, data, 5, sizes, pitches, box_rows, 128);
}

}  // namespace bq
