#include "nybble/ops/drafting.h"

#include "nybble/ops/checker.h"

namespace nybble {

void AcceptOp::validate(const Arguments& arguments, const DeviceDescription& device) {
  const Checker check(kName, device);
  check.pointer("runs", arguments.runs);
  check.pointer("token_ids", arguments.token_ids);
  check.pointer("draws", arguments.draws);
  check.that(arguments.drafting <= arguments.count && arguments.drafting <= arguments.pass_stride,
             "there is no room for ", arguments.drafting, " runs to draft");
  check.that(arguments.pages <= arguments.row_stride, "a page table's rows overlap");
  if (arguments.drafting == 0) return;
  check.pointer("last_rows", arguments.last_rows);
  check.pointer("positions", arguments.positions);
  check.pointer("sampling", arguments.sampling);
  check.pointer("page_tables", arguments.page_tables);
  check.pointer("pass_page_tables", arguments.pass_page_tables);
}

std::string GatherOp::describe() const { return concat("width ", width); }

void GatherOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  const Checker check(kName, device);
  const MatrixView& input = arguments.input;
  check.aligned_matrix("input", input, arguments.rows != nullptr ? input.rows : arguments.tokens(), width,
                       input.dtype);
  check.aligned_matrix("output", arguments.output, arguments.tokens(), width, input.dtype);
}

}  // namespace nybble
