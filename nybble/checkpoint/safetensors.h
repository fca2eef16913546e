// The safetensors format: an 8-byte length, a JSON header of that length, then the tensors back to back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble {

constexpr int64_t kMaxSafetensorsHeaderBytes = 100'000'000;  // the format's own limit

using TensorShape = std::vector<int64_t>;

struct Tensor {
  std::string_view dtype;  // as the format spells it: "BF16", "U8", "F8_E4M3", ...
  TensorShape shape;
  std::span<const std::byte> bytes;  // row-major, of any alignment
};

std::string describe_shape(const TensorShape& shape);  // "[2, 3]"

// The named tensors of one file, pointing into `bytes`. They are known to tile its data exactly.
std::vector<std::pair<std::string, Tensor>> parse_safetensors(std::span<const std::byte> bytes,
                                                              const std::string& file);

}  // namespace nybble
