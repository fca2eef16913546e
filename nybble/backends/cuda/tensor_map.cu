#include "nybble/backends/cuda/tensor_map.h"

#include <cudaTypedefs.h>

#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/weights/layout.h"

namespace nybble::cuda {
namespace {

// Through the runtime, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "find the driver's tensor maps");
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
        "find the driver's tensor maps");
#endif
  require(function != nullptr, "the NVIDIA driver has no tensor maps");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Each has the innermost dimension first. Strides are in bytes.
struct Extents {
  int64_t sizes[3];
  int64_t strides[2];
  int box[3];
};

CUtensorMap encode(void* data, CUtensorMapDataType type, const Extents& extents, CUtensorMapSwizzle swizzle) {
  static const auto kEncode = find_map_encoder();
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      kEncode(&map, type, 3, data, reinterpret_cast<const cuuint64_t*>(extents.sizes),
              reinterpret_cast<const cuuint64_t*>(extents.strides),
              reinterpret_cast<const cuuint32_t*>(extents.box), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA could not map an operand: driver error ", status);
  return map;
}

}  // namespace

CUtensorMap map_tiles(const PackedWeight& weight, int box_bytes, int box_strips) {
  const StripGeometry geometry = StripGeometry::of(weight.shape);
  return encode(weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                {{geometry.strip_bytes / 8, geometry.strips, weight.shape.experts},
                 {geometry.strip_bytes, geometry.strip_offset(1, 0)},
                 {box_bytes / 8, box_strips, 1}},
                CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap map_input(const MatrixView& input, int64_t groups, int box_tokens) {
  const int64_t columns = input.columns / groups;
  return encode(
      input.data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
      {{columns, groups, input.rows}, {2 * columns, 2 * input.row_stride}, {kTileColumns, 1, box_tokens}},
      CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace nybble::cuda
