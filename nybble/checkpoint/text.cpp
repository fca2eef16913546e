#include "nybble/checkpoint/text.h"

#include <cstdint>

#include "nybble/core/error.h"

namespace nybble {
namespace {

void append_utf8(std::string& text, uint32_t code) {
  const int continuations = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const uint32_t lead = continuations == 0 ? 0 : 0xFF80U >> continuations;
  text += static_cast<char>(lead | code >> 6 * continuations);
  for (int shift = 6 * (continuations - 1); shift >= 0; shift -= 6) {
    text += static_cast<char>(0x80 | (code >> shift & 0x3F));
  }
}

std::string from_utf16(std::string_view bytes, bool big_endian, std::string_view file) {
  const auto unit_at = [&](size_t offset) {
    require(offset + 2 <= bytes.size(), file, " ends in the middle of a UTF-16 character");
    const uint32_t first = static_cast<uint8_t>(bytes[offset]);
    const uint32_t second = static_cast<uint8_t>(bytes[offset + 1]);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  std::string text;
  for (size_t offset = 0; offset < bytes.size(); offset += 2) {
    uint32_t code = unit_at(offset);
    if (code >= 0xD800 && code < 0xDC00) {
      offset += 2;
      const uint32_t low = unit_at(offset);
      require(low >= 0xDC00 && low < 0xE000, file, " is not valid UTF-16");
      code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr size_t kLongest = 200;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  for (const char character : text.substr(0, kLongest)) {
    const auto byte = static_cast<uint8_t>(character);
    if (byte >= 0x20 && byte < 0x7F) {
      shown += character;
    } else {
      shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    }
  }
  if (text.size() > kLongest) shown += "...";
  return shown;
}

std::string to_utf8(std::string_view bytes, std::string_view file) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  if (bytes.starts_with("\xFF\xFE")) return from_utf16(bytes.substr(2), false, file);
  if (bytes.starts_with("\xFE\xFF")) return from_utf16(bytes.substr(2), true, file);
  // JSON starts with an ASCII character, so a zero byte gives away UTF-16 that has no mark.
  if (bytes.size() >= 2 && (bytes[0] == 0) != (bytes[1] == 0)) return from_utf16(bytes, bytes[0] == 0, file);
  return std::string(bytes);
}

}  // namespace nybble
