nybble_library(models
  SOURCES built_in.cpp generated_source.cpp model.cpp quantize_weights.cpp quantized_export.cpp stored_source.cpp
          blocks/attention.cpp blocks/cuts.cpp blocks/delta_net.cpp blocks/delta_rule.cpp blocks/experts.cpp
          blocks/latent_cache.cpp blocks/layers.cpp
          blocks/mhc_residual.cpp blocks/mlp.cpp blocks/residual.cpp blocks/rope_settings.cpp blocks/scope.cpp blocks/settings.cpp
          blocks/vocabulary.cpp
          drafters/deepseek_v4_mtp.cpp drafters/drafters.cpp drafters/eagle3.cpp drafters/eagle3_config.cpp
          drafters/parts.cpp drafters/qwen_mtp.cpp
          blocks/compressed_attention.cpp blocks/compressed_settings.cpp families/deepseek_v4.cpp
          families/families.cpp families/gpt_oss.cpp families/granite_moe.cpp families/llama.cpp
          families/qwen3.cpp families/qwen3_5.cpp families/qwen3_moe.cpp families/qwen3_next.cpp
          families/qwen_hybrid.cpp
          outline/attention.cpp outline/feed_forward.cpp outline/model_types.cpp outline/outline.cpp
          outline/outline_plan.cpp
  USES checkpoint program)
