#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/backends/cpu/weights.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

Assessment assess(const EmbeddingOp& op, int64_t tokens, const DeviceDescription& device) {
  const auto bytes = static_cast<double>(tokens * tile_bytes(op.table));
  return {.microseconds = roofline_microseconds(device, bytes, 0), .precision = "float32"};
}

void launch(const EmbeddingOp& op, const EmbeddingOp::Arguments& arguments, const LaunchContext&) {
  parallel_for(arguments.tokens(), items_per_task(op.table.columns), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int32_t id = arguments.row_of(token);
      for (int copy = 0; copy < op.copies; ++copy) {
        unpack_bfloat16_row(tile_start(arguments.table, 0, id / kTileRows), id % kTileRows, op.multiplier,
                            arguments.output.row<float>(token) + copy * op.table.columns, op.table.columns);
      }
    }
  });
}

}  // namespace

Kernel<EmbeddingOp> embedding_kernel() {
  return {"avx2_embedding", Backend::kCpu, {Feature::kAvx2}, assess, launch};
}

}  // namespace nybble::cpu
