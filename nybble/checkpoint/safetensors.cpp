#include "nybble/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "nybble/checkpoint/json.h"
#include "nybble/checkpoint/text.h"
#include "nybble/core/comma_separated.h"

namespace nybble {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are read in place");

constexpr int64_t kMaxExtent = int64_t{1} << 50;  // of a dimension, an element count or an offset
constexpr size_t kMaxRank = 16;
constexpr size_t kLengthBytes = 8;

struct ElementType {
  std::string_view name;
  int bits;
};

constexpr auto kElementTypes = std::to_array<ElementType>(
    {{"BF16", 16},   {"F16", 16},    {"F32", 32},        {"F64", 64},       {"C64", 64}, {"BOOL", 8},
     {"U8", 8},      {"I8", 8},      {"U16", 16},        {"I16", 16},       {"U32", 32}, {"I32", 32},
     {"U64", 64},    {"I64", 64},    {"F8_E4M3", 8},     {"F8_E5M2", 8},    {"F4", 4},   {"F8_E8M0", 8},
     {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}});

ElementType read_element_type(const Json& dtype) {
  const std::string name = dtype.text();
  for (const ElementType& type : kElementTypes) {
    if (type.name == name) return type;
  }
  dtype.refuse("is ", dtype.show(), ", which is not a safetensors type");
}

Tensor read_tensor(const Json& entry, std::span<const std::byte> data) {
  const ElementType type = read_element_type(entry["dtype"]);
  const Json shape = entry["shape"];
  if (!shape) shape.refuse("is missing");
  Tensor tensor{.dtype = type.name};
  int64_t elements = 1;
  for (const Json& dimension : shape.elements()) {
    const int64_t extent = tensor.shape.emplace_back(dimension.integer(0, kMaxExtent));
    if (tensor.shape.size() > kMaxRank) shape.refuse("has more than ", kMaxRank, " dimensions");
    if (extent != 0 && elements > kMaxExtent / extent) shape.refuse("is too large: ", shape.show());
    elements *= extent;
  }

  const std::vector<Json> offsets = entry["data_offsets"].elements();
  if (offsets.size() != 2) entry["data_offsets"].refuse("must be a list of two offsets");
  const int64_t begin = offsets[0].integer(0, kMaxExtent);
  const int64_t end = offsets[1].integer(begin, kMaxExtent);
  if ((end - begin) * 8 != elements * type.bits) {
    entry.refuse("has ", end - begin, " bytes, which does not fit ", type.name, " ",
                 describe_shape(tensor.shape));
  }
  if (end > std::ssize(data)) {
    entry.refuse("ends ", end - std::ssize(data),
                 " bytes past the end of the file, which is truncated; download it again");
  }
  tensor.bytes = data.subspan(begin, end - begin);
  return tensor;
}

void require_exact_tiling(std::vector<std::pair<std::string, Tensor>>& tensors,
                          std::span<const std::byte> data, const std::string& file) {
  std::sort(tensors.begin(), tensors.end(), [](const auto& left, const auto& right) {
    return std::pair(left.second.bytes.data(), left.second.bytes.size()) <
           std::pair(right.second.bytes.data(), right.second.bytes.size());
  });
  const std::byte* next = data.data();
  std::string_view previous;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.bytes.data() < next) fail(file, ": ", printable(name), " overlaps ", printable(previous));
    if (tensor.bytes.data() > next) fail(file, ": no tensor owns the bytes before ", printable(name));
    next += tensor.bytes.size();
    previous = name;
  }
  const int64_t left_over = data.data() + data.size() - next;
  require(left_over == 0, file, " is corrupt: it has ", left_over, " bytes after its last tensor");
}

}  // namespace

std::string describe_shape(const TensorShape& shape) { return concat("[", comma_separated(shape), "]"); }

std::vector<std::pair<std::string, Tensor>> parse_safetensors(std::span<const std::byte> bytes,
                                                              const std::string& file) {
  require(bytes.size() >= kLengthBytes, file, " is truncated: it has only ", bytes.size(), " bytes");
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), kLengthBytes);
  require(header_bytes <= kMaxSafetensorsHeaderBytes, file,
          " is corrupt or not a safetensors file: its header claims ", header_bytes,
          " bytes, and the limit is ", kMaxSafetensorsHeaderBytes);
  require(header_bytes <= bytes.size() - kLengthBytes, file, " is truncated: its header needs ", header_bytes,
          " bytes, and the file has ", bytes.size(), "; download it again");
  const Json header = Json::parse({reinterpret_cast<const char*>(bytes.data()) + kLengthBytes, header_bytes},
                                  file + " (header)");
  const std::span<const std::byte> data = bytes.subspan(kLengthBytes + header_bytes);

  std::vector<std::pair<std::string, Tensor>> tensors;
  for (const auto& [name, entry] : header.members()) {
    if (name != "__metadata__") tensors.emplace_back(name, read_tensor(entry, data));
  }
  require_exact_tiling(tensors, data, file);
  return tensors;
}

}  // namespace nybble
