// Runs an NVFP4 MoE layer on the best device at hand, and compares it with the reference back end.
#include <nybble/formats/minifloat.h>
#include <nybble/layers/moe.h>

#include <cmath>
#include <iostream>
#include <vector>

namespace {

using nybble::DType;
using nybble::MatrixView;

constexpr int64_t kTokens = 4;
constexpr int64_t kExperts = 8;
constexpr int64_t kHidden = 256;
constexpr int64_t kWidth = 128;

// Generated weights. For a checkpoint's, use WeightMatrix::dense with pointers to its codes and scales.
nybble::WeightStack make_stack(int64_t rows, int64_t columns, bool gated) {
  nybble::WeightStack stack{.format = nybble::WeightFormat::kNvfp4, .experts = kExperts, .gated = gated};
  for (int64_t index = 0; index < kExperts * (gated ? 2 : 1); ++index) {
    const nybble::WeightRecipe recipe{.seed = static_cast<uint64_t>(rows + index), .deviation = 0.05F};
    stack.matrices.push_back(nybble::WeightMatrix::generated("expert", stack.format, rows, columns, recipe));
  }
  return stack;
}

MatrixView random_matrix(nybble::Arena& arena, DType dtype, int64_t columns) {
  std::vector<uint16_t> narrow(kTokens * columns);
  std::vector<float> wide(narrow.size());
  for (size_t index = 0; index < narrow.size(); ++index) {
    narrow[index] = nybble::BFloat16::encode(2 * nybble::random_unit(columns, index) - 1);
    wide[index] = nybble::BFloat16::decode(narrow[index]);
  }
  if (dtype == DType::kFloat32) return MatrixView::dense(arena.store<float>(wide), dtype, kTokens, columns);
  return MatrixView::dense(arena.store<uint16_t>(narrow), dtype, kTokens, columns);
}

std::vector<float> download(nybble::Device& device, const MatrixView& matrix) {
  std::vector<float> wide(matrix.rows * matrix.columns);
  if (matrix.dtype == DType::kFloat32) {
    device.download(wide.data(), matrix.data, std::ssize(wide) * 4);
    return wide;
  }
  std::vector<uint16_t> narrow(wide.size());
  device.download(narrow.data(), matrix.data, std::ssize(narrow) * 2);
  for (size_t index = 0; index < wide.size(); ++index) wide[index] = nybble::BFloat16::decode(narrow[index]);
  return wide;
}

std::vector<float> run_layer(std::string_view device_name) {
  const auto device = nybble::open_device(device_name);
  const nybble::DeviceDescription& description = device->description();

  nybble::Moe moe(make_stack(kWidth, kHidden, true), make_stack(kHidden, kWidth, false), {.top_k = 2},
                  description, {.max_tokens = kTokens});
  std::cout << description.name << " runs " << moe.plan().range_for(kTokens).chosen().kernel << '\n';
  nybble::Arena weights(*device, moe.arena_bytes(), "weights");
  moe.load(weights);

  const int64_t workspace_bytes = moe.plan().workspace_bytes();
  nybble::Arena memory(*device, workspace_bytes + (1 << 20), "activations");
  const DType dtype = description.activation_dtype();
  const MatrixView input = random_matrix(memory, dtype, kHidden);
  const MatrixView logits = random_matrix(memory, DType::kFloat32, kExperts);
  const auto output =
      MatrixView::dense(memory.take(kTokens * kHidden * size_of(dtype)), dtype, kTokens, kHidden);

  moe.run(input, logits, output,
          {&description, device->stream(), memory.take(workspace_bytes), workspace_bytes});
  return download(*device, output);
}

}  // namespace

int main() try {
  const std::vector<float> actual = run_layer("auto");
  const std::vector<float> expected = run_layer("reference");
  double difference = 0;
  double size = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    difference = std::hypot(difference, actual[index] - expected[index]);
    size = std::hypot(size, expected[index]);
  }
  std::cout << "relative error " << difference / size << '\n';
  return difference / size < 0.02 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
