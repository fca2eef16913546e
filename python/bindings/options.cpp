// Options by name, from the table.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <algorithm>

#include "nybble/engine/option_table.h"
#include "python/bindings/bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

using Kernels = decltype(EngineOptions::kernels);

template <class... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};
template <class... Functions>
Overloaded(Functions...) -> Overloaded<Functions...>;

// The names that python/nybble/_options.py knows the types by.
const char* type_name(bool /*value*/) { return "flag"; }
const char* type_name(int64_t /*value*/) { return "integer"; }
const char* type_name(const std::optional<int64_t>& /*value*/) { return "integer"; }
const char* type_name(double /*value*/) { return "number"; }
const char* type_name(const std::string& /*value*/) { return "text"; }
const char* type_name(const Kernels& /*value*/) { return "kernels"; }
const char* type_name(const std::optional<SpeculationOptions>& /*value*/) { return "speculation"; }

nb::dict describe(const Option& option) {
  nb::dict row;
  const auto describe_member = [&](const char* part, const char* type, const auto& default_value) {
    row["part"] = part;
    row["type"] = type;
    row["default"] = default_value;
  };
  const EngineOptions defaults;
  std::visit(
      Overloaded{
          [&](const SourceOption& source) { describe_member("source", "text", source.default_value); },
          [&](const FormatMember&) { describe_member("model", "text", OptionValue()); },
          [&](const CountMember&) { describe_member("model", "integer", OptionValue()); },
          [&](const SwitchMember&) { describe_member("model", "flag", false); },
          [&](auto member) { describe_member("engine", type_name(defaults.*member), defaults.*member); }},
      option.member);
  std::string flag = concat("--", option.name);
  std::ranges::replace(flag, '_', '-');
  nb::dict command_defaults;
  if (option.serve_default) command_defaults["serve"] = *option.serve_default;
  row["name"] = option.name;
  row["commands"] = option.commands;
  row["command_defaults"] = command_defaults;
  row["flag"] = option.flag.empty() ? std::string_view(flag) : option.flag;
  row["metavar"] = option.metavar;
  row["help"] = option.help;
  return row;
}

Typed<"list[nybble._reports.Option]"> describe_table() {
  nb::list rows;
  for (const Option& option : option_table()) rows.append(describe(option));
  return rows;
}

// Calls `assign(option, value)` for each value but None. It returns whether the option is one of its own.
template <class Assign>
void assign_each(const nb::kwargs& given, const Assign& assign) {
  for (const auto& [key, value] : given) {
    if (value.is_none()) continue;
    const auto name = nb::cast<std::string_view>(key);
    const auto option = std::ranges::find(option_table(), name, &Option::name);
    require(option != option_table().end() && assign(*option, value), "unknown option ", name);
  }
}

template <class Field>
void convert(nb::handle value, Field& field) {
  if constexpr (std::is_same_v<Field, int64_t> || std::is_same_v<Field, std::optional<int64_t>>) {
    field = nb::cast<Integer>(value).value;
  } else {
    field = nb::cast<Field>(value);
  }
}

void construct_options(EngineOptions* self, const nb::kwargs& given) {
  EngineOptions options;
  assign_each(given, [&](const Option& option, nb::handle value) {
    return std::visit(
        [&]<class Member>(Member member) {
          if constexpr (std::is_member_pointer_v<Member>) convert(value, options.*member);
          return std::is_member_pointer_v<Member>;
        },
        option.member);
  });
  new (self) EngineOptions(std::move(options));
}

void construct_speculation(SpeculationOptions* self, Integer num_speculative_tokens,
                           std::optional<Integer> prompt_lookup_min, std::optional<Integer> prompt_lookup_max,
                           const std::string& method, const std::optional<std::filesystem::path>& model,
                           bool exact, bool adaptive) {
  require(method == "ngram" || method == "mtp" || method == "eagle3",
          "there is no method of drafting named '", method, "'");
  std::optional<DrafterOptions> drafter;
  if (method != "ngram")
    drafter = {method == "mtp" ? DrafterKind::kMtp : DrafterKind::kEagle3, model.value_or("").string(),
               exact};
  new (self) SpeculationOptions{num_speculative_tokens.value, unwrap(prompt_lookup_min),
                                unwrap(prompt_lookup_max), std::move(drafter), adaptive};
}

}  // namespace

ModelOptions to_model_options(const nb::kwargs& given) {
  ModelOptions options;
  assign_each(given, [&](const Option& option, nb::handle value) {
    if (std::holds_alternative<std::optional<SpeculationOptions> EngineOptions::*>(option.member)) {
      options.drafter = nb::cast<SpeculationOptions>(value).drafter;
      return true;
    }
    const auto* format = std::get_if<FormatMember>(&option.member);
    if (format != nullptr) options.*format->member = format->parse(nb::cast<std::string>(value), option.name);
    const auto* count = std::get_if<CountMember>(&option.member);
    if (count != nullptr) convert(value, options.*count->member);
    const auto* flag = std::get_if<SwitchMember>(&option.member);
    if (flag != nullptr) convert(value, options.*flag->member);
    return format != nullptr || count != nullptr || flag != nullptr;
  });
  return options;
}

void bind_options(nb::module_& module) {
  nb::class_<SpeculationOptions>(module, "SpeculationOptions")
      .def("__init__", construct_speculation, nb::kw_only(), "num_speculative_tokens"_a,
           "prompt_lookup_min"_a = nb::none(), "prompt_lookup_max"_a = nb::none(), "method"_a = "ngram",
           "model"_a = nb::none(), "exact"_a = false, "adaptive"_a = true,
           nb::sig("def __init__(self, *, num_speculative_tokens: int, prompt_lookup_min: int | None = None, "
                   "prompt_lookup_max: int | None = None, method: str = 'ngram', "
                   "model: str | os.PathLike[str] | None = None, exact: bool = False, adaptive: bool = True) "
                   "-> None"));
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def("__init__", construct_options, nb::sig("def __init__(self, **options: object) -> None"),
           "The table's engine options. None takes the default. `Engine` and `plan` check the values.");
  module.def("option_table", describe_table);
}

}  // namespace nybble::python
