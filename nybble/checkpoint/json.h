#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nybble/core/error.h"

namespace nybble {

// A value in a JSON file, or the lack of one. It knows its file and key, so every error names both.
// Null reads as missing, because config files write unset options as null.
class Json {
 public:
  static constexpr int kMaxDepth = 64;
  static constexpr int64_t kMaxValues = 4'000'000;

  Json() = default;  // missing

  // `text` must hold one object, in UTF-8.
  static Json parse(std::string_view text, std::string file);

  explicit operator bool() const;      // whether it is neither missing nor null
  [[nodiscard]] bool is_null() const;  // for the few keys where null differs from missing
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_unset() const;  // missing, null, false, zero or empty

  // A missing value has no members and no elements.
  Json operator[](std::string_view key) const;
  [[nodiscard]] Json either(std::string_view key, std::string_view older_key) const;
  [[nodiscard]] std::vector<std::pair<std::string, Json>> members() const;
  [[nodiscard]] std::vector<Json> elements() const;
  [[nodiscard]] std::vector<Json> one_or_several() const;  // a lone value reads as a list of one

  // Ranges include both ends. Without a fallback, a missing value is an error.
  [[nodiscard]] int64_t integer(int64_t least, int64_t greatest) const;
  [[nodiscard]] int64_t integer_or(int64_t fallback, int64_t least, int64_t greatest) const;
  [[nodiscard]] double number(double least, double greatest) const;
  [[nodiscard]] double number_or(double fallback, double least, double greatest) const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string text_or(std::string_view fallback) const;
  [[nodiscard]] bool boolean_or(bool fallback) const;

  [[nodiscard]] std::string where() const;  // "model/config.json: rope_scaling.factor"
  [[nodiscard]] std::string show() const;   // the value, safe to print

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(where(), " ", parts...);
  }
  // "... is "gelu", which is not supported; nybble supports `supported`"
  [[noreturn]] void refuse_unsupported(std::string_view supported = {}) const;
  // For a setting of which only one value is supported.
  void require_text_or_missing(std::string_view only) const {
    if (text_or(only) != only) refuse_unsupported(only);
  }
  void require_integer_or_missing(int64_t only) const {
    if (integer_or(only, INT32_MIN, INT32_MAX) != only) refuse_unsupported(concat(only));
  }

 private:
  struct Document;

  [[nodiscard]] Json child(const void* value, std::string path) const;
  [[nodiscard]] std::string path_to(std::string_view key) const;
  [[noreturn]] void refuse_as_not(std::string_view expected) const;

  std::shared_ptr<const Document> document_;
  const void* value_ = nullptr;  // untyped, so that only json.cpp compiles the JSON library
  std::string path_;
};

}  // namespace nybble
