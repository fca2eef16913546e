// The multi-token prediction head of Qwen3-Next, Qwen3.5 and Qwen3.6: one of the model's attention layers.
#include "nybble/models/drafters/drafters.h"
#include "nybble/models/drafters/parts.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

// The float32 start of the residual.
Value combine_inputs(const Scope& mtp, Value state, const DecoderSettings& decoder) {
  Program& program = mtp.program();
  const int64_t hidden = decoder.hidden;
  const Value embedded = look_up(program, model_weight(program, WeightKind::kEmbedding));
  const Value both = program.add_value(2 * hidden);
  join(program,
       {{embedded, (mtp / "pre_fc_norm_embedding").norm(hidden), both.slice(0, hidden)},
        {state, (mtp / "pre_fc_norm_hidden").norm(hidden), both.slice(hidden, hidden)}},
       decoder.norm_epsilon);
  const Value start = program.add_value(hidden, Precision::kFloat32);
  const WeightId fc =
      mtp.projections(WeightKind::kMlp, {"fc"}, hidden, 2 * hidden, MatrixRole::kReadsResidual);
  program.body.push_back(product("fc", both, fc, start));
  return start;
}

}  // namespace

void record_qwen_mtp(Trunk trunk, const Json& config, const LayerBlock& feed_forward) {
  const Json layers = config.either("mtp_num_hidden_layers", "num_nextn_predict_layers");
  if (layers.integer_or(1, 0, kMaxLayers) > 1) layers.refuse_unsupported("an MTP head of one layer");
  const Json own_embedding = config["mtp_use_dedicated_embeddings"];
  if (own_embedding.boolean_or(false)) own_embedding.refuse_unsupported();
  const DecoderSettings& decoder = *trunk.decoder;
  const Scope mtp = (trunk.root / "mtp").with_norm_offset(decoder.norm_offset);
  require_stored_mtp(mtp / "fc", start_drafter(mtp.model()));

  Program& program = mtp.program();
  DrafterProgram drafter;
  drafter.intake = program.record_apart([&] { drafter.state = trunk.last.read(trunk.final_norm); }).body;
  drafter.pass = program.record_apart([&] {
    PlainResidual residual(combine_inputs(mtp, drafter.state, decoder), decoder);
    const Scope layer = mtp / "layers" / 0;
    residual.add(attend(layer / "self_attn", residual.read(layer / "input_layernorm"), decoder.attention));
    residual.add(feed_forward(layer, 0, residual.read(layer / "post_attention_layernorm")));
    drafter.next_state = residual.finish(mtp / "norm");
    project_logits(mtp, drafter.next_state, borrow_head(program), decoder.vocabulary);
  });
  program.drafter = std::move(drafter);
}

}  // namespace nybble
