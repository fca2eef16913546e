// Reads weights in each dialect. The tensors themselves say which one; the config has no part in it.
// Names, shapes, types and global scales are checked, but no matrix is read.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nybble/checkpoint/tensor_store.h"
#include "nybble/formats/weight_matrix.h"

namespace nybble {

// Of a safetensors type, if it is BF16, F16 or F32.
std::optional<WeightFormat> plain_format_of(std::string_view dtype);

bool has_matrix(const TensorStore& store, const std::string& module);

// The [rows, columns] weight of a linear module such as "model.layers.0.self_attn.q_proj".
WeightMatrix take_matrix(TensorStore& store, const std::string& module, int64_t rows, int64_t columns);

struct FusedShape {
  int64_t experts = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;  // a plain tensor is [experts, columns, rows]
};

bool has_fused_matrices(const TensorStore& store, const std::string& name);

// One matrix for each expert, from the plain tensor `name` or from gpt-oss's `name`_blocks and `name`_scales.
std::vector<WeightMatrix> take_fused_matrices(TensorStore& store, const std::string& name, FusedShape shape);

// A small plain tensor, flattened. Refuses values that are not finite.
std::vector<float> take_floats(TensorStore& store, const std::string& name, const TensorShape& shape);

// The same for `bytes`, which are a piece of the tensor `name`.
std::vector<float> finite_floats(const TensorStore& store, const std::string& name, WeightFormat format,
                                 std::span<const std::byte> bytes);

// A tensor of I64 or I32, flattened. Refuses values that are not from 0 to `count` - 1.
std::vector<int32_t> take_indices(TensorStore& store, const std::string& name, const TensorShape& shape,
                                  int64_t count);

// Whether a tensor only serves activation or KV-cache quantisation, or repeats what the config says.
bool is_auxiliary_tensor(std::string_view name);

// Lets the pages under a matrix leave the process.
void drop_pages(const MappedFiles& files, const WeightMatrix& matrix);

}  // namespace nybble
