#include "nybble/layers/weight_stack.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "nybble/backends/backends.h"
#include "nybble/core/error.h"

namespace nybble {
namespace {

bool has_fp8_blocks(const WeightMatrix& matrix) { return matrix.fp8_scales.scales_per_row > 1; }

// A grid of FP8 scales has no stride of its own, so its part is copied to `fp8_scales`.
WeightMatrix slice_columns(const WeightMatrix& matrix, Slice columns, std::vector<float>& fp8_scales) {
  WeightMatrix slice = matrix;
  slice.columns = columns.count;
  slice.values += matrix.column_stride != 0 ? columns.first * matrix.column_stride
                                            : value_bytes(matrix.format, columns.first);
  if (matrix.scales != nullptr) slice.scales += scale_bytes(matrix.format, columns.first);
  if (!has_fp8_blocks(matrix)) return slice;
  const Fp8Scales& whole = matrix.fp8_scales;
  const int64_t blocks = fp8_blocks(columns.count);
  fp8_scales.resize((whole.grid_row(matrix.rows - 1) + 1) * blocks);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t block = 0; block < blocks; ++block)
      fp8_scales[whole.grid_row(row) * blocks + block] =
          whole.at(row, columns.first / kFp8WeightBlock + block);
  }
  slice.fp8_scales.data = reinterpret_cast<const std::byte*>(fp8_scales.data());
  slice.fp8_scales.type = Fp8Scales::Type::kFloat32;
  slice.fp8_scales.scales_per_row = blocks;
  return slice;
}

void require_cut_between_blocks(const WeightMatrix& matrix, WeightFormat format, Slice columns) {
  const int64_t block = has_fp8_blocks(matrix) ? kFp8WeightBlock : block_size(format);
  for (const int64_t cut : {columns.first, columns.end()}) {
    require(cut % block == 0 || cut == matrix.columns, "the ranks would split ", matrix.name, " at column ",
            cut, ", but its ", name_of(format), " scales are for blocks of ", block,
            "; use a smaller tensor_parallel_size");
  }
}

ExponentRange pack_matrix(Device& device, const WeightMatrix& matrix, std::optional<Slice> columns,
                          const PackedWeight& target, int64_t expert, int64_t first_row,
                          std::optional<float> shared_scale) {
  const WeightFormat format = target.shape.format;
  std::optional<OwnedWeightMatrix> converted;
  std::vector<float> fp8_scales;
  WeightMatrix source = matrix;
  if (matrix.recipe) {  // no need to generate it in one format and convert it to another
    source = WeightMatrix::generated(matrix.name, format, matrix.rows, target.shape.columns, *matrix.recipe);
  } else {
    // Quantising to FP8 chooses one scale for a whole row, so it comes before the cut.
    if (format == WeightFormat::kFp8 && matrix.format != format)
      source = converted.emplace(convert(matrix, format)).matrix;
    if (columns) source = slice_columns(source, *columns, fp8_scales);
    if (source.format != format || source.column_stride != 0)
      source = converted.emplace(convert(source, format, shared_scale)).matrix;
  }
  const ExponentRange exponents = check_scales(source);
  device.pack(source, target, expert, first_row);
  require_finite(source);  // only now, when packing has brought the values into the caches
  return exponents;
}

bool needs_input_scale(const WeightShape& shape) {
  return is_native_fp4(shape.activations) && shape.format == WeightFormat::kNvfp4;
}

float input_scale_of(const WeightMatrix& matrix) {
  return matrix.recipe ? kGeneratedInputScale : matrix.input_scale;
}

void require_input_scale(const WeightMatrix& matrix) {
  const float scale = input_scale_of(matrix);
  require(scale != 0, matrix.name,
          " has no usable input scale; NVFP4 activations need a checkpoint that was calibrated for them");
  require(scale > 0 && std::isnormal(scale) && std::isnormal(1 / scale), matrix.name,
          " has an input scale of ", scale, ", under which activations cannot be quantised");
}

// A stack's range of MXFP4 scales, and which tensors hold its two ends.
struct NamedRange {
  ExponentRange range;
  std::string_view least_name;
  std::string_view greatest_name;

  void include(ExponentRange other, std::string_view name) {
    if (other.least < range.least) least_name = name;
    if (other.greatest > range.greatest) greatest_name = name;
    range.include(other);
  }

  void require_to_fit_fp8() const {
    require(range.span() <= kWidestFp8Span, "the block scales of a layer's experts span ", range.span(),
            " powers of two, from byte ", int{range.least}, " in ", least_name, " to byte ",
            int{range.greatest}, " in ", greatest_name, ", and FP8 activations allow at most ",
            kWidestFp8Span, "; load it without FP8 activations");
  }
};

}  // namespace

WeightShape WeightStack::shape(Activations activations) const {
  const auto count = static_cast<int64_t>(matrices.size());
  require(experts > 0 && count > 0 && count % experts == 0, count, " matrices cannot be shared among ",
          experts, " experts");
  require(format == resident_format(format), "devices do not hold ", name_of(format), " weights");
  const int64_t per_expert = count / experts;
  const WeightMatrix& first = matrices.front();
  WeightShape shape{format, experts, 0, columns ? columns->count : first.columns, gated, activations};
  for (int64_t index = 0; index < count; ++index) {
    const WeightMatrix& matrix = matrices[index];
    const WeightMatrix& twin = gated ? first : matrices[index % per_expert];
    require(matrix.rows > 0 && matrix.columns > 0, matrix.name, " is empty");
    require(matrix.rows == twin.rows && matrix.columns == first.columns, matrix.name, " is [", matrix.rows,
            ", ", matrix.columns, "], but must be [", twin.rows, ", ", first.columns, "] to go with ",
            first.name);
    require(matrix.format == format || !is_quantized(matrix.format), matrix.name, " is ",
            name_of(matrix.format), ", but the layer that it belongs to is ", name_of(format));
    require_whole_blocks(matrix, format);
    if (columns) require_cut_between_blocks(matrix, format, *columns);
    if (needs_input_scale(shape)) require_input_scale(matrix);
    if (index < per_expert) shape.rows += matrix.rows;
  }
  require(!gated || per_expert == 2, first.name, ": a gated weight needs one gate and one up matrix");
  require(bias.empty() || static_cast<int64_t>(bias.size()) == experts * shape.rows, "the bias of ",
          first.name, " must have ", experts * shape.rows, " values, not ", bias.size());
  return shape;
}

std::string WeightStack::without_input_scale() const {
  const auto found = std::ranges::find(matrices, 0, input_scale_of);
  return format == WeightFormat::kNvfp4 && found != matrices.end() ? found->name : "";
}

int64_t WeightStack::arena_bytes(Backend backend, Activations activations) const {
  return Arena::footprint(packed_bytes(backend, shape(activations))) + Arena::stored_footprint<float>(bias);
}

std::optional<float> WeightStack::shared_scale(int64_t expert) const {
  if (format != WeightFormat::kNvfp4) return std::nullopt;
  const std::span<const WeightMatrix> whole = uncut.empty() ? matrices : uncut;
  const size_t per_expert = whole.size() / experts;
  return nvfp4_global_scale(whole.subspan(expert * per_expert, per_expert));
}

PackedWeight WeightStack::pack(Arena& arena, const PackObserver& observer, Activations activations) const {
  Device& device = arena.device();
  PackedWeight packed{.shape = shape(activations), .layout = device.description().backend};
  if (needs_input_scale(packed.shape)) {
    packed.input_scale = input_scale_of(*std::ranges::max_element(matrices, {}, input_scale_of));
  }
  packed.data = arena.take(packed_bytes(packed.layout, packed.shape));
  packed.bias = arena.store<float>(bias);
  NamedRange exponents;
  int64_t row = 0;
  std::optional<float> scale;
  for (const WeightMatrix& matrix : matrices) {
    const int64_t expert = row / packed.shape.rows;
    const int64_t first_row = row % packed.shape.rows;
    if (first_row == 0) scale = shared_scale(expert);
    exponents.include(pack_matrix(device, matrix, columns, packed, expert, first_row, scale), matrix.name);
    row += matrix.rows;
    if (observer) observer(matrix);
  }
  device.synchronize();
  // Only now, so that no packing is left in the queue when the error frees the arena.
  if (activations == Activations::kFp8) exponents.require_to_fit_fp8();
  packed.exponents = exponents.range;
  return packed;
}

}  // namespace nybble
