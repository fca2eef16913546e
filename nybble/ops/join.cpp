#include "nybble/ops/join.h"

#include <span>

#include "nybble/ops/checker.h"

namespace nybble {

std::string JoinOp::describe() const { return concat(parts, " of width ", width); }

void JoinOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  check.that(parts >= 1 && parts <= kMostParts, "there must be 1 to ", kMostParts, " parts, not ", parts);
  const auto check_rows = [&](std::string_view name, const MatrixView& view) {
    const DType dtype = view.dtype == DType::kFloat32 ? DType::kFloat32 : device.activation_dtype();
    check.aligned_matrix(name, view, arguments.tokens(), width, dtype);
  };
  for (const Part& part : std::span(arguments.parts).first(parts)) {
    check_rows("input", part.input);
    if (part.added.data != nullptr) check_rows("added", part.added);
    if (part.weight != nullptr) check.aligned_pointer("weight", part.weight);
    check_rows("output", part.output);
  }
}

}  // namespace nybble
