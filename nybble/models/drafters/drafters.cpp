#include "nybble/models/drafters/drafters.h"

#include <utility>

namespace nybble {
namespace {

// Below this many weights, NVFP4 saves too few microseconds over FP8 to pay for the drafts that it spoils.
constexpr int64_t kLargeHead = 60'000'000;

// A draft is bound by the bytes that it reads. Rounding them can change how often it is right, and nothing
// else.
WeightFormat cheaper_format(const Weight& weight) {
  const WeightMatrix& first =
      (weight.stack.uncut.empty() ? weight.stack.matrices : weight.stack.uncut).front();
  if (weight.kind == WeightKind::kHead) {
    const bool has_blocks = first.columns % block_size(WeightFormat::kNvfp4) == 0;
    return has_blocks && first.rows * first.columns >= kLargeHead ? WeightFormat::kNvfp4 : WeightFormat::kFp8;
  }
  const bool is_projection = weight.kind == WeightKind::kAttention || weight.kind == WeightKind::kMlp ||
                             weight.kind == WeightKind::kExperts;
  return is_projection ? WeightFormat::kFp8 : weight.stack.format;
}

void give_format(Program& program, Weight& weight, bool exact) {
  WeightStack& stack = weight.stack;
  if (weight.tied_to) {
    weight.tied_to = program.owner_of(*weight.tied_to);
    stack.format = program[*weight.tied_to].stack.format;
  }
  if (!exact && !is_quantized(stack.format)) stack.format = cheaper_format(weight);
  static_cast<void>(stack.shape());  // refuses a stack of several formats
}

void finish_own_checkpoint(Model& model, WeightSource& source) {
  Model head{.architecture = "EAGLE-3 head", .layers = 1};
  source.finish(head);
  model.release = [ours = model.release, theirs = head.release](const WeightMatrix& matrix) {
    ours(matrix);
    theirs(matrix);
  };
  model.checkpoint_bytes += head.checkpoint_bytes;
  model.warnings.insert(model.warnings.end(), head.warnings.begin(), head.warnings.end());
  if (!model.kv_scale_fault) model.kv_scale_fault = head.kv_scale_fault;
}

}  // namespace

void finish_drafter(Model& model) {
  const std::optional<DrafterRequest> request = std::exchange(model.drafter_request, {});
  if (!request) return;
  if (!request->first_weight) {
    require(request->options.kind != DrafterKind::kMtp, model.architecture,
            " has no MTP head; the speculative method mtp is for Qwen3.5, Qwen3.6, Qwen3-Next and "
            "DeepSeek-V4. Use eagle3 with a head that was trained for this model, or ngram");
    fail("the speculative method eagle3 does not support ", model.architecture, "; use mtp or ngram");
  }
  for (Weight& weight : std::span(model.program.weights).subspan(*request->first_weight))
    give_format(model.program, weight, request->options.exact);
  if (request->source) finish_own_checkpoint(model, *request->source);
}

}  // namespace nybble
