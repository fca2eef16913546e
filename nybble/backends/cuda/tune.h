#pragma once
#include <cstdlib>
inline int tune(const char* name, int fallback) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : fallback;
}
