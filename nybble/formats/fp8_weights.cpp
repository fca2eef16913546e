#include "nybble/formats/fp8_weights.h"

#include <cstring>

#include "nybble/formats/minifloat.h"

namespace nybble {
namespace {

template <class Stored>
Stored read(const std::byte* data, int64_t index) {
  Stored stored;
  std::memcpy(&stored, data + index * sizeof(Stored), sizeof(Stored));
  return stored;
}

}  // namespace

float Fp8Scales::at(int64_t row, int64_t block) const {
  const int64_t index = grid_row(row) * scales_per_row + (scales_per_row > 1 ? block : 0);
  if (type == Type::kBFloat16) return BFloat16::decode(read<uint16_t>(data, index));
  if (type == Type::kFloat16) return Float16::decode(read<uint16_t>(data, index));
  return type == Type::kUe8m0 ? UE8M0::decode(read<uint8_t>(data, index)) : read<float>(data, index);
}

}  // namespace nybble
