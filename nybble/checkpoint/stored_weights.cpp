#include "nybble/checkpoint/stored_weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "nybble/core/error.h"

namespace nybble {
namespace {

struct ForeignTensor {
  std::string_view suffix;
  std::string_view scheme;
};

constexpr auto kForeignTensors = std::to_array<ForeignTensor>({{".qweight", "AWQ or GPTQ"},
                                                               {".pre_quant_scale", "AWQ or SVDQuant"},
                                                               {".weight.absmax", "bitsandbytes"}});

void refuse_foreign_tensors(const TensorStore& store, const std::string& module) {
  for (const ForeignTensor& foreign : kForeignTensors) {
    const std::string name = module + std::string(foreign.suffix);
    if (store.find(name) != nullptr) {
      fail(store.where(name), " belongs to ", foreign.scheme, " quantisation, which is not supported");
    }
  }
}

WeightFormat plain_format(TensorStore& store, const std::string& name) {
  const std::string_view dtype = store.take(name).dtype;
  if (const std::optional<WeightFormat> format = plain_format_of(dtype)) return *format;
  fail(store.where(name), " is ", dtype, ", but must be BF16, F16 or F32",
       dtype.starts_with("F8") ? "; FP8 is supported as F8_E4M3, for linear modules and experts stored apart"
       : dtype == "I8"         ? "; I8 is supported as MXFP4, with a `scale` beside it"
                               : "");
}

const uint8_t* take_bytes(TensorStore& store, const std::string& name, std::string_view dtype,
                          const TensorShape& shape) {
  const std::string_view stored = store.take(name).dtype;
  if (stored != dtype) fail(store.where(name), " is ", stored, ", but must be ", dtype);
  return reinterpret_cast<const uint8_t*>(store.take(name, shape).bytes.data());
}

const uint8_t* take_block_scales(TensorStore& store, const std::string& name, WeightFormat format,
                                 const TensorShape& shape) {
  if (format == WeightFormat::kNvfp4) return take_bytes(store, name, "F8_E4M3", shape);
  return take_bytes(store, name, store.take(name).dtype == "F8_E8M0" ? "F8_E8M0" : "U8", shape);
}

// ModelOpt stores the multiplier, and compressed-tensors its reciprocal.
float take_global_scale(TensorStore& store, const std::string& name, bool reciprocal) {
  const TensorShape shape = store.take(name).shape.empty() ? TensorShape{} : TensorShape{1};
  const float stored = take_floats(store, name, shape).front();
  const bool usable = reciprocal ? std::isnormal(stored) && stored > 0 : stored >= 0;
  if (!usable) fail(store.where(name), " is ", stored, ", which is not a usable global scale");
  return reciprocal ? 1 / stored : stored;
}

// Only FP4 activations need it, and other tools leave junk in it, so one that cannot be used counts as
// absent.
float take_input_scale(TensorStore& store, const std::string& name, bool reciprocal) {
  if (store.find(name) == nullptr) return 0;
  try {
    const float scale = take_global_scale(store, name, reciprocal);
    return std::isnormal(scale) && std::isnormal(1 / scale) ? scale : 0;
  } catch (const Error&) {
    return 0;
  }
}

// DeepSeek calls the scales of both FP8 and MXFP4 `scale`.
bool has_deepseek_scales(const TensorStore& store, const std::string& module) {
  return store.find(module + ".scale") != nullptr && store.find(module + ".weight_scale") == nullptr;
}

WeightMatrix take_fp4(TensorStore& store, const std::string& module, const std::string& name,
                      WeightFormat format, int64_t rows, int64_t columns) {
  WeightMatrix matrix = WeightMatrix::dense(name, format, rows, columns, nullptr);
  require_whole_blocks(matrix, format);
  const bool deepseek = has_deepseek_scales(store, module);
  const std::string_view dtype = deepseek && store.take(name).dtype == "I8" ? "I8" : "U8";
  matrix.values = reinterpret_cast<const std::byte*>(take_bytes(store, name, dtype, {rows, columns / 2}));
  matrix.scales = take_block_scales(store, module + (deepseek ? ".scale" : ".weight_scale"), format,
                                    {rows, columns / block_size(format)});
  return matrix;
}

WeightMatrix take_modelopt(TensorStore& store, const std::string& module, int64_t rows, int64_t columns) {
  WeightMatrix matrix = take_fp4(store, module, module + ".weight", WeightFormat::kNvfp4, rows, columns);
  matrix.global_scale = take_global_scale(store, module + ".weight_scale_2", false);
  matrix.input_scale = take_input_scale(store, module + ".input_scale", false);
  return matrix;
}

WeightMatrix take_compressed(TensorStore& store, const std::string& module, int64_t rows, int64_t columns) {
  const std::string global_scale = module + ".weight_global_scale";
  const bool nvfp4 =
      store.find(global_scale) != nullptr || store.take(module + ".weight_scale").dtype == "F8_E4M3";
  WeightMatrix matrix = take_fp4(store, module, module + ".weight_packed",
                                 nvfp4 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4, rows, columns);
  if (!nvfp4) return matrix;
  matrix.global_scale = take_global_scale(store, global_scale, true);
  matrix.input_scale = take_input_scale(store, module + ".input_global_scale", true);
  return matrix;
}

Fp8Scales::Type fp8_scale_type(TensorStore& store, const std::string& name) {
  if (store.take(name).dtype == "F8_E8M0") return Fp8Scales::Type::kUe8m0;
  const WeightFormat format = plain_format(store, name);
  if (format == WeightFormat::kFloat32) return Fp8Scales::Type::kFloat32;
  return format == WeightFormat::kFloat16 ? Fp8Scales::Type::kFloat16 : Fp8Scales::Type::kBFloat16;
}

// The shape says what a scale covers. Exporters differ only in the axes of size 1 that they add.
Fp8Scales take_fp8_scales(TensorStore& store, const std::string& name, int64_t rows, int64_t columns) {
  const TensorShape& shape = store.take(name).shape;
  const auto is_one_of = [&](std::initializer_list<TensorShape> shapes) {
    return std::ranges::count(shapes, shape) > 0;
  };
  Fp8Scales scales{.data = store.take(name).bytes.data()};
  if (is_one_of({{}, {1}, {1, 1}})) {
    scales.rows_per_scale = rows;
  } else if (is_one_of(
                 {{fp8_blocks(rows), fp8_blocks(columns)}, {fp8_blocks(rows), 1, fp8_blocks(columns), 1}})) {
    scales.rows_per_scale = kFp8WeightBlock;
    scales.scales_per_row = fp8_blocks(columns);
  } else if (!is_one_of({{rows}, {rows, 1}})) {
    fail(store.where(name), " is ", describe_shape(shape), ", but the scales of an FP8 weight of [", rows,
         ", ", columns, "] must be one value, [", rows, ", 1] for rows, or [", fp8_blocks(rows), ", ",
         fp8_blocks(columns), "] for blocks of 128 x 128");
  }
  scales.type = fp8_scale_type(store, name);
  return scales;
}

WeightMatrix take_fp8(TensorStore& store, const std::string& module, int64_t rows, int64_t columns) {
  const std::string name = module + ".weight";
  WeightMatrix matrix = WeightMatrix::dense(name, WeightFormat::kFp8, rows, columns,
                                            store.take(name, {rows, columns}).bytes.data());
  // Despite its name, weight_scale_inv multiplies too.
  std::string scales = name + (store.find(name + "_scale_inv") != nullptr ? "_scale_inv" : "_scale");
  if (has_deepseek_scales(store, module)) scales = module + ".scale";
  require(store.find(scales) != nullptr, store.where(name),
          " is FP8, but has neither a weight_scale nor a weight_scale_inv nor a scale");
  matrix.fp8_scales = take_fp8_scales(store, scales, rows, columns);
  return matrix;
}

WeightMatrix take_any_dialect(TensorStore& store, const std::string& module, int64_t rows, int64_t columns) {
  if (store.find(module + ".weight_packed") != nullptr) return take_compressed(store, module, rows, columns);
  const std::string name = module + ".weight";
  const std::string_view dtype = store.take(name).dtype;
  if ((dtype == "I8" || dtype == "U8") && has_deepseek_scales(store, module))
    return take_fp4(store, module, name, WeightFormat::kMxfp4, rows, columns);
  if (dtype == "U8") return take_modelopt(store, module, rows, columns);
  if (dtype == "F8_E4M3") return take_fp8(store, module, rows, columns);
  const WeightFormat format = plain_format(store, name);
  return WeightMatrix::dense(name, format, rows, columns, store.take(name, {rows, columns}).bytes.data());
}

template <class Integer>
std::vector<int64_t> read_integers(std::span<const std::byte> bytes) {
  std::vector<Integer> aligned(bytes.size() / sizeof(Integer));
  std::memcpy(aligned.data(), bytes.data(), bytes.size());
  return {aligned.begin(), aligned.end()};
}

// Expert 0 of a fused tensor; the others follow it.
WeightMatrix take_first_expert(TensorStore& store, const std::string& name, FusedShape shape) {
  const auto [experts, rows, columns, transposed] = shape;
  if (store.find(name + "_blocks") != nullptr) {
    constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
    WeightMatrix matrix = WeightMatrix::dense(name + "_blocks", kFormat, rows, columns, nullptr);
    require_whole_blocks(matrix, kFormat);
    const int64_t blocks = columns / block_size(kFormat);
    matrix.values = reinterpret_cast<const std::byte*>(
        take_bytes(store, matrix.name, "U8", {experts, rows, blocks, block_size(kFormat) / 2}));
    matrix.scales = take_block_scales(store, name + "_scales", kFormat, {experts, rows, blocks});
    return matrix;
  }
  const WeightFormat format = plain_format(store, name);
  const Tensor& tensor =
      store.take(name, {experts, transposed ? columns : rows, transposed ? rows : columns});
  WeightMatrix matrix = WeightMatrix::dense(name, format, rows, columns, tensor.bytes.data());
  if (transposed) {
    matrix.row_stride = value_bytes(format, 1);
    matrix.column_stride = value_bytes(format, rows);
  }
  return matrix;
}

}  // namespace

std::optional<WeightFormat> plain_format_of(std::string_view dtype) {
  if (dtype == "BF16") return WeightFormat::kBFloat16;
  if (dtype == "F16") return WeightFormat::kFloat16;
  if (dtype == "F32") return WeightFormat::kFloat32;
  return std::nullopt;
}

bool has_matrix(const TensorStore& store, const std::string& module) {
  return store.find(module + ".weight") != nullptr || store.find(module + ".weight_packed") != nullptr;
}

WeightMatrix take_matrix(TensorStore& store, const std::string& module, int64_t rows, int64_t columns) {
  refuse_foreign_tensors(store, module);
  WeightMatrix matrix = take_any_dialect(store, module, rows, columns);
  matrix.name = store.stored_name(matrix.name);
  return matrix;
}

bool has_fused_matrices(const TensorStore& store, const std::string& name) {
  return store.find(name) != nullptr || store.find(name + "_blocks") != nullptr;
}

std::vector<WeightMatrix> take_fused_matrices(TensorStore& store, const std::string& name, FusedShape shape) {
  const WeightMatrix first = take_first_expert(store, name, shape);
  std::vector<WeightMatrix> matrices(shape.experts, first);
  for (int64_t expert = 0; expert < shape.experts; ++expert) {
    const int64_t elements_before = expert * shape.rows * shape.columns;
    matrices[expert].name += '[' + std::to_string(expert) + ']';
    matrices[expert].values += value_bytes(first.format, elements_before);
    matrices[expert].scales += scale_bytes(first.format, elements_before);
  }
  return matrices;
}

std::vector<float> take_floats(TensorStore& store, const std::string& name, const TensorShape& shape) {
  const WeightFormat format = plain_format(store, name);
  return finite_floats(store, name, format, store.take(name, shape).bytes);
}

std::vector<float> finite_floats(const TensorStore& store, const std::string& name, WeightFormat format,
                                 std::span<const std::byte> bytes) {
  std::vector<float> values(bytes.size() / value_bytes(format, 1));
  decode_row(WeightMatrix::dense({}, format, 1, std::ssize(values), bytes.data()), 0, values);
  const auto bad =
      std::find_if(values.begin(), values.end(), [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) fail(store.where(name), " holds ", *bad, ", which is not a finite number");
  return values;
}

std::vector<int32_t> take_indices(TensorStore& store, const std::string& name, const TensorShape& shape,
                                  int64_t count) {
  const Tensor& tensor = store.take(name, shape);
  if (tensor.dtype != "I64" && tensor.dtype != "I32")
    fail(store.where(name), " is ", tensor.dtype, ", but must be I64 or I32");
  const std::vector<int64_t> values =
      tensor.dtype == "I64" ? read_integers<int64_t>(tensor.bytes) : read_integers<int32_t>(tensor.bytes);
  const auto bad = std::ranges::find_if(values, [&](int64_t value) { return value < 0 || value >= count; });
  if (bad != values.end()) fail(store.where(name), " holds ", *bad, ", which is not from 0 to ", count - 1);
  return {values.begin(), values.end()};
}

bool is_auxiliary_tensor(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"input_scale", "input_global_scale", "input_zero_point", "output_scale", "q_scale", "k_scale",
       "v_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point", "k_bias", "v_bias",
       "activation_scale", "weight_shape", "inv_freq"});
  return std::find(kNames.begin(), kNames.end(), name.substr(name.rfind('.') + 1)) != kNames.end();
}

void drop_pages(const MappedFiles& files, const WeightMatrix& matrix) {
  const int64_t last_row = matrix.rows - 1;
  const int64_t row_bytes = matrix.column_stride == 0
                                ? value_bytes(matrix.format, matrix.columns)
                                : (matrix.columns - 1) * matrix.column_stride + value_bytes(matrix.format, 1);
  if (matrix.values != nullptr)
    files.drop_pages(std::span(matrix.values, last_row * matrix.row_stride + row_bytes));
  if (matrix.scales == nullptr) return;
  const int64_t scale_count = last_row * matrix.scale_row_stride + scale_bytes(matrix.format, matrix.columns);
  files.drop_pages(std::as_bytes(std::span(matrix.scales, scale_count)));
}

}  // namespace nybble
