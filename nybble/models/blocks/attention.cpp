#include "nybble/ops/attention.h"

#include "nybble/models/blocks/blocks.h"
#include "nybble/models/blocks/cuts.h"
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

// The rank's, among all of the layer's.
struct OwnHeads {
  HeadShape all;
  Slice queries;
  Slice keys;
};

// With fewer KV heads than ranks, several ranks copy one, and split its query heads.
OwnHeads own_heads(const Scope& module, const HeadShape& all) {
  const Shard& shard = module.shard();
  if (all.kv_heads >= shard.ranks) {
    const Slice keys = shard.share_of(all.kv_heads);
    return {all, keys * all.group(), keys};
  }
  require(shard.ranks % all.kv_heads == 0 && shard.ranks <= all.query_heads, "tensor_parallel_size ",
          shard.ranks, " cannot split ", module.name(), ", which has ", all.query_heads, " heads and ",
          all.kv_heads, " KV heads; use at most ", all.kv_heads, ", or a multiple of that up to ",
          all.query_heads);
  const int64_t copies = shard.ranks / all.kv_heads;
  const int64_t key = shard.rank / copies;
  return {all, Shard{shard.rank % copies, copies}.share_of(all.group()) + key * all.group(), {key, 1}};
}

Cache declare_cache(const Scope& module, const AttentionSettings& settings, const OwnHeads& own) {
  const auto rows = [heads = settings.heads, window = settings.window](const Target& target) {
    require_whole_blocks(target.kv_format, heads.dimension);
    return Rows{.row_bytes = KvLayout(target.kv_format, heads).page_bytes() / kPageTokens, .window = window};
  };
  return {module.program().add_state(rows), module.program().add_state(rows),
          module.source().kv_scales(module.name() + '.', own.all.kv_heads)};
}

// [tokens, qkv_width]
Value project_qkv(const Scope& module, Value input, const AttentionSettings& settings, const OwnHeads& own) {
  const HeadShape& all = own.all;
  const Value qkv = module.program().add_value(heads_of(settings).qkv_width());
  int64_t column = 0;
  for (const auto& [name, rows, kept] :
       {std::tuple{"q_proj", all.first_key_column(), own.queries * all.query_stride()},
        {"k_proj", all.kv_width(), own.keys * all.dimension},
        {"v_proj", all.kv_width(), own.keys * all.dimension}}) {
    const WeightId weight = module.projections(WeightKind::kAttention, {name}, rows, input.columns,
                                               MatrixRole::kReadsResidual, settings.biases);
    module.program().body.push_back(
        product("qkv", input, keep_rows(module, weight, {kept}), qkv.slice(column, kept.count)));
    column += kept.count;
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
Value read_cache(const Scope& module, Value queries, const Cache& cache, const AttentionSettings& settings,
                 const OwnHeads& own) {
  Program& program = module.program();
  std::optional<VectorId> sinks;
  if (settings.sinks)
    sinks = program.add_vector(
        keep_values((module / "sinks").bias_if(true, {own.all.query_heads}), {own.queries}));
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

Value attend(const Scope& module, Value input, AttentionSettings settings) {
  const OwnHeads own = own_heads(module, heads_of(settings));
  settings.heads.query_heads = static_cast<int>(own.queries.count);
  settings.heads.kv_heads = static_cast<int>(own.keys.count);
  const Value qkv = project_qkv(module, input, settings, own);
  const Cache cache = declare_cache(module, settings, own);
  rotate(module, qkv, cache, settings);
  const Value attended =
      read_cache(module, qkv.slice(0, heads_of(settings).first_key_column()), cache, settings, own);
  const int64_t width = settings.output_width.value_or(input.columns);
  const WeightId weight = module.projections(WeightKind::kAttention, {"o_proj"}, width, own.all.query_width(),
                                             MatrixRole::kWritesResidual, settings.biases);
  keep_columns(module, weight, own.queries * own.all.dimension);
  const Value update = module.program().add_value(width);
  module.program().body.push_back(product("attention_output", attended, weight, update));
  return sum_of_parts(module, update);
}

}  // namespace nybble
