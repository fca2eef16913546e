#pragma once

#include <string>
#include <string_view>

namespace nybble {

// Text from a file, made safe for a message: cut short, with every byte but printable ASCII escaped.
std::string printable(std::string_view text);

// The contents of a text file as UTF-8, without its byte-order mark. Reads UTF-8 and either order of UTF-16.
std::string to_utf8(std::string_view bytes, std::string_view file);

}  // namespace nybble
