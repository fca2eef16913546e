// DeepSeek-V4's blocks ask for tensors under DeepSeek's names. transformers has its own, and by default saves
// a mixture of the two.
#pragma once

#include <array>

#include "nybble/checkpoint/tensor_store.h"

namespace nybble {

// Each applies to the result of those before it.
inline constexpr auto kDeepseekV4Respellings = std::to_array<Respelling>({
    {".model.", "."},
    {".embed_tokens.", ".embed."},
    {".lm_head.", ".head."},
    {".hc_head.hc_", ".hc_head_"},
    {".attn_hc.", ".hc_attn_"},
    {".ffn_hc.", ".hc_ffn_"},
    {".input_layernorm.", ".attn_norm."},
    {".post_attention_layernorm.", ".ffn_norm."},

    {".self_attn.", ".attn."},
    {".attn.norm.", ".attn.kv_norm."},
    {".sinks.", ".attn_sink."},
    {".q_a_norm.", ".q_norm."},
    {".q_a_proj.", ".wq_a."},
    {".q_b_proj.", ".wq_b."},
    {".kv_proj.", ".wkv."},
    {".o_a_proj.", ".wo_a."},
    {".o_b_proj.", ".wo_b."},
    {".compressor.indexer.wq_b.", ".indexer.wq_b."},
    {".compressor.indexer.scorer.", ".indexer."},
    {".compressor.indexer.", ".indexer.compressor."},
    {".compressor.gate_proj.", ".compressor.wgate."},
    {".compressor.kv_norm.", ".compressor.norm."},
    {".position_bias.", ".ape."},

    {".mlp.", ".ffn."},
    {".e_score_correction_bias.", ".bias."},
    {".gate_proj.", ".w1."},
    {".up_proj.", ".w3."},
    {".down_proj.", ".w2."},
    {".experts.w2.", ".experts.down_proj."},  // fused experts have no name of DeepSeek's
});

}  // namespace nybble
