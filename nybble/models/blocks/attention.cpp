#include "nybble/ops/attention.h"

#include "nybble/models/blocks/blocks.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

// What RoPE writes and attention reads.
struct Cache {
  StateId keys;
  StateId values;
  KvScales scales;

  [[nodiscard]] KvCacheView view(KvFormat format, const Frame& frame) const {
    return {frame.pages(keys), frame.pages(values), has_tensor_scale(format) ? scales : KvScales{}};
  }
};

HeadShape heads_of(const AttentionSettings& settings) {
  HeadShape heads = settings.heads;
  heads.gated = settings.output_gate;
  return heads;
}

Cache declare_cache(const Scope& module, const AttentionSettings& settings) {
  const auto rows = [heads = settings.heads, window = settings.window](const Target& target) {
    require_whole_blocks(target.kv_format, heads.dimension);
    return Rows{.row_bytes = KvLayout(target.kv_format, heads).page_bytes() / kPageTokens, .window = window};
  };
  return {module.program().add_state(rows), module.program().add_state(rows),
          module.source().kv_scales(module.name() + '.', settings.heads.kv_heads)};
}

// [tokens, qkv_width]
Value project_qkv(const Scope& module, Value input, const AttentionSettings& settings) {
  const HeadShape heads = heads_of(settings);
  const Value qkv = module.program().add_value(heads.qkv_width());
  int64_t column = 0;
  for (const auto& [name, rows] : {std::pair{"q_proj", heads.first_key_column()},
                                   {"k_proj", heads.kv_width()},
                                   {"v_proj", heads.kv_width()}}) {
    const WeightId weight = module.projections(WeightKind::kAttention, {name}, rows, input.columns,
                                               MatrixRole::kReadsResidual, settings.biases);
    module.program().body.push_back(product("qkv", input, weight, qkv.slice(column, rows)));
    column += rows;
  }
  return qkv;
}

void rotate(const Scope& module, Value qkv, const Cache& cache, const AttentionSettings& settings) {
  const auto norm = [&](std::string_view name) {
    return settings.head_norms ? std::optional((module / name).norm(settings.heads.dimension)) : std::nullopt;
  };
  const auto op = [heads = heads_of(settings), epsilon = settings.norm_epsilon,
                   magnitude = settings.rope_magnitude,
                   pairs = static_cast<int>(settings.rope_frequencies.size())](const Target& target) {
    return RopeOp{heads, epsilon, magnitude, target.kv_format, heads.dimension - 2 * pairs};
  };
  const auto arguments = [qkv, cache, frequencies = module.shared_vector(settings.rope_frequencies),
                          query_norm = norm("q_norm"),
                          key_norm = norm("k_norm")](const RopeOp& planned, Frame& frame) {
    return RopeOp::Arguments{frame.write(qkv),         frame.vector(frequencies),
                             frame.vector(query_norm), frame.vector(key_norm),
                             frame.batch(cache.keys),  cache.view(planned.kv_format, frame)};
  };
  module.program().body.emplace_back("rope", Call<RopeOp>{op, arguments});
}

// A step's one-token runs share no keys, its drafts share them among a few tokens, and its prompts among
// many. So each kind gets its own kernel.
Value read_cache(const Scope& module, Value queries, const Cache& cache, const AttentionSettings& settings) {
  Program& program = module.program();
  std::optional<VectorId> sinks;
  if (settings.sinks)
    sinks = program.add_vector((module / "sinks").bias_if(true, {settings.heads.query_heads}));
  const Value output = program.add_value(settings.heads.query_width());
  const auto record = [&](std::string_view role, std::optional<bool> has_drafts) {
    const auto op = [has_drafts, whole = AttentionOp{heads_of(settings), settings.scale, settings.window}](
                        const Target& target) {
      AttentionOp part = whole;
      part.kv_format = target.kv_format;
      if (has_drafts) part.longest_run = static_cast<int>(*has_drafts ? 1 + target.draft_tokens : 1);
      return part;
    };
    const auto arguments = [=](const AttentionOp& planned, Frame& frame) {
      const AttentionOp::Arguments whole{frame.read(queries), frame.vector(sinks), frame.batch(cache.keys),
                                         cache.view(planned.kv_format, frame), frame.write(output)};
      return planned.longest_run > 0 ? whole.only_short_runs() : whole.after_short_runs();
    };
    program.body.emplace_back(role, Call<AttentionOp>{op, arguments}, StepFilter{.has_drafts = has_drafts});
  };
  record("decode_attention", false);
  record("draft_attention", true);
  record("prompt_attention", std::nullopt);
  return output;
}

}  // namespace

Value attend(const Scope& module, Value input, const AttentionSettings& settings) {
  const Value qkv = project_qkv(module, input, settings);
  const Cache cache = declare_cache(module, settings);
  rotate(module, qkv, cache, settings);
  const Value attended =
      read_cache(module, qkv.slice(0, heads_of(settings).first_key_column()), cache, settings);
  const int64_t width = settings.output_width.value_or(input.columns);
  const WeightId weight = module.projections(WeightKind::kAttention, {"o_proj"}, width, attended.columns,
                                             MatrixRole::kWritesResidual, settings.biases);
  const Value update = module.program().add_value(width);
  module.program().body.push_back(product("attention_output", attended, weight, update));
  return update;
}

}  // namespace nybble
