// Every option that a user can give when a model is loaded. Validation, the Python binding, `nybble.plan` and
// the command line all walk this table.
//
// To add an option, add a field with its default to EngineOptions or ModelOptions, a row to option_table.cpp,
// and a keyword to `LLM`.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "nybble/engine/options.h"

namespace nybble {

// A value as the user gives it. The first alternative stands for none.
using OptionValue = std::variant<std::monostate, bool, int64_t, double, std::string_view>;

// A weight format, given by its name.
struct FormatMember {
  std::optional<WeightFormat> ModelOptions::*member;
  WeightFormat (*parse)(std::string_view name, std::string_view option);
};

// A number for ModelOptions. Its range depends on the model.
struct CountMember {
  std::optional<int64_t> ModelOptions::*member;
};

// A flag for ModelOptions. It is off by default.
struct SwitchMember {
  bool ModelOptions::*member;
};

// Text that says which files to load. It is spent before a model is opened, so no struct holds it.
struct SourceOption {
  OptionValue default_value = {};
};

// Where an option's value goes, which gives it its type. Its default is the member's.
using OptionMember =
    std::variant<bool EngineOptions::*, int64_t EngineOptions::*, std::optional<int64_t> EngineOptions::*,
                 double EngineOptions::*, std::string EngineOptions::*,
                 decltype(EngineOptions::kernels) EngineOptions::*,
                 std::optional<SpeculationOptions> EngineOptions::*, FormatMember, CountMember, SwitchMember,
                 SourceOption>;

// An integer may equal `least`; any other number must be above it.
struct OptionRange {
  int64_t least;
  std::optional<int64_t> most = {};
};

struct Option {
  std::string_view name;  // of the member, and of the keyword in Python
  OptionMember member;
  std::optional<OptionRange> range = {};
  // Of "llm", "run", "serve", "plan", "bench decode" and "eval". "plan" is also `nybble.plan`.
  std::vector<std::string_view> commands;
  std::optional<OptionValue> serve_default = {};  // where it differs; none, if `serve` works it out
  std::string_view flag = {};  // by default the name with dashes. One for a bool turns its default around
  std::string_view metavar = {};
  std::string_view help;  // of the flag
};

// In the order of `--help`.
std::span<const Option> option_table();

// Refuses a number outside its row's range, naming the option.
void check_ranges(const EngineOptions& options);

}  // namespace nybble
