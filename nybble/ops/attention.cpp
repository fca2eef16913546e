#include "nybble/ops/attention.h"

namespace nybble {

AttentionOp::Arguments AttentionOp::Arguments::only_single_runs() const {
  Arguments part = *this;
  part.queries.rows = part.output.rows = part.batch.sequences = batch.single_runs;
  part.batch.longest_run = 1;
  return part;
}

AttentionOp::Arguments AttentionOp::Arguments::after_single_runs() const {
  Arguments part = *this;
  part.first_token = batch.single_runs;
  return part;
}

}  // namespace nybble
