#include "nybble/backends/host/drafting.h"

#include <cstring>

namespace nybble::host {

void accept(const AcceptOp::Arguments& arguments) {
  for (int32_t index = 0; index < arguments.count; ++index) arguments.settle(index);
  for (int32_t index = 0; index < arguments.drafting; ++index) {
    for (int32_t table = 0; table < arguments.tables; ++table) {
      for (int32_t page = 0; page < arguments.pages; ++page) arguments.copy_page(index, table, page);
    }
  }
}

void gather(const GatherOp::Arguments& arguments) {
  const MatrixView& output = arguments.output;
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    std::memcpy(output.slice_rows(token, 1).data, arguments.input.slice_rows(arguments.row_of(token), 1).data,
                output.columns * size_of(output.dtype));
  }
}

}  // namespace nybble::host
