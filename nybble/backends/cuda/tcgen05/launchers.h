// Native FP4 products on sm_100 to sm_110, by CUTLASS's grouped GEMM. It leaves bare float32 sums, so that
// rows keep their own global scales and biases, and are rounded as every other kernel rounds them. Plain C++,
// shared by planner and launchers.
#pragma once

#include "nybble/backends/cuda/native/launchers.h"

namespace nybble::cuda {

constexpr int kTcgen05Tile = 128;                        // tokens, and rows of the weight
constexpr int64_t kTcgen05SharedBytes = 227 << 10;       // its stages take all that a block may have
constexpr int64_t kTcgen05BytesForEachProcessor = 1024;  // of tensor maps, which the kernel rewrites
// CUTLASS reads so many arrays, with an entry of at most so many bytes for each group.
constexpr int64_t kGroupArrays = 11;
constexpr int64_t kGroupEntryBytes = 32;

// One product, in groups of input rows. In an MoE layer a group is an expert's tokens. In a linear one it is
// every token, for one of LinearOp::groups.
struct Tcgen05Product {
  PackedWeight weight;
  BlockScaledShape input_shape;
  BlockScaledView input;  // each group's scales start on a multiple of 128 rows
  MatrixView sums;        // float32 [rows of the output, rows of the weight in the order of their strips]
  std::byte* group_arrays;
  std::byte* tensor_maps;
  int groups;

  static int64_t sum_count(const WeightShape& weight, int64_t rows) {
    return rows * RowsGeometry::of(weight).rows;
  }

  // Its memory, and of the weight only the shape. Products that run in turn may share their `sums`.
  static Tcgen05Product take(WorkspaceParts& parts, const WeightShape& weight, int64_t rows, int64_t groups,
                             float* sums, bool of_experts, const DeviceDescription& device) {
    const RowsGeometry geometry = RowsGeometry::of(weight);
    const BlockScaledShape shape{native_activation_format(weight.format), geometry.columns, true,
                                 of_experts ? groups : 0};
    const int64_t copies = of_experts ? 1 : groups;
    const int64_t scale_rows = shape.scale_rows(rows);
    return {{weight},
            shape,
            {parts.take<uint8_t>(copies * rows * shape.row_bytes()),
             parts.take<uint8_t>(copies * scale_rows * shape.scale_columns()), scale_rows},
            MatrixView::dense(sums, DType::kFloat32, rows, geometry.rows),
            parts.take<std::byte>(kGroupArrays * kGroupEntryBytes * groups),
            parts.take<std::byte>(kTcgen05BytesForEachProcessor * device.processors),
            static_cast<int>(groups)};
  }

  static Tcgen05Product take_dense(WorkspaceParts& parts, const WeightShape& weight, int64_t tokens,
                                   int64_t groups, const DeviceDescription& device) {
    return take(parts, weight, tokens, groups, parts.take<float>(sum_count(weight, tokens)), false, device);
  }
};

// Where an MoE layer's groups are, in device memory. Routing gives each expert that has tokens one tile, and
// each tile is a group. Groups past the last tile are empty.
struct ExpertGroups {
  const TokenTile* tiles = nullptr;  // null for a linear layer
  const int32_t* tile_count = nullptr;
  int32_t* first_rows = nullptr;        // [groups + 1], written
  int32_t* first_scale_rows = nullptr;  // [groups + 1], written
  int32_t* scale_shifts = nullptr;      // [experts], written: from a row to its row of scales
};

// Fills the group arrays of one product, or of two that have the same groups.
void launch_group_description(const Tcgen05Product& first, const Tcgen05Product* second,
                              const ExpertGroups& experts, const LaunchContext& context);

// On Hopper, which only tests give this product, a plain twin reads the same arrays.
void launch_tcgen05_product(const Tcgen05Product& product, const LaunchContext& context);
void launch_cutlass_gemm(const Tcgen05Product& product, const LaunchContext& context);

// An MoE layer's assignments, as GroupedWorkspace has them. Null for a linear layer.
struct Assignments {
  const int32_t* experts = nullptr;
  const int32_t* positions = nullptr;
  int slots = 1;
};

// Copies each token's quantised row to its assignments' rows of the product's input.
void launch_gather_rows(const NativeRows& tokens, const Assignments& assignments, const int32_t* scale_shifts,
                        const Tcgen05Product& product, const LaunchContext& context);

// From the product's sums to `output`. If that has a column for every row of a gated weight, the activation
// is left out.
void launch_finish_rows(const Tcgen05Product& product, const Assignments& assignments,
                        GatedActivation activation, const MatrixView& output, const LaunchContext& context);

}  // namespace nybble::cuda
