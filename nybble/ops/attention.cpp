#include "nybble/ops/attention.h"

namespace nybble {

AttentionOp::Arguments AttentionOp::Arguments::only_short_runs() const {
  Arguments part = *this;
  part.queries.rows = part.output.rows = batch.short_tokens;
  part.batch.sequences = batch.short_runs;
  part.batch.longest_prompt = part.batch.longest_prompt_context = 0;
  return part;
}

AttentionOp::Arguments AttentionOp::Arguments::after_short_runs() const {
  Arguments part = *this;
  part.skips_short_runs = true;
  return part;
}

}  // namespace nybble
