// The input is a safetensors file. It is parsed in place, so the sanitizer sees any read past its end.
#include <cstdlib>

#include "nybble/checkpoint/safetensors.h"
#include "tests/fuzz/check_message.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  try {
    const std::byte* previous_end = bytes.data();
    for (const auto& [name, tensor] : nybble::parse_safetensors(bytes, "input")) {
      if (tensor.bytes.data() < previous_end) std::abort();
      previous_end = tensor.bytes.data() + tensor.bytes.size();
      if (previous_end > bytes.data() + size) std::abort();
    }
  } catch (const nybble::Error& error) {
    nybble::check_message(error.what());
  }
  return 0;
}
