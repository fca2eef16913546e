// Lists in messages. This header is not installed.
#pragma once

#include <functional>
#include <string>

#include "nybble/core/error.h"

namespace nybble {

template <class Items, class NameOf = std::identity>
std::string comma_separated(const Items& items, NameOf name = {}) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : ", ", std::invoke(name, item));
  return text;
}

}  // namespace nybble
