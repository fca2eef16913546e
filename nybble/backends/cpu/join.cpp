#include <algorithm>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {

void launch_join(const JoinOp& op, const JoinOp::Arguments& arguments, const LaunchContext& /*context*/) {
  parallel_for(arguments.tokens() * op.parts, items_per_task(op.width), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const JoinOp::Part& part = arguments.parts[item % op.parts];
      const int64_t token = item / op.parts;
      auto* output = part.output.row<float>(token);
      std::copy_n(part.input.row<float>(token), op.width, output);
      if (part.added.data != nullptr) add_scaled(output, part.added.row<float>(token), 1, op.width);
      if (part.weight != nullptr) rms_normalize(output, part.weight, op.epsilon, output, op.width);
    }
  });
}

}  // namespace nybble::cpu
