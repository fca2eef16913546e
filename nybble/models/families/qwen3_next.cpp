#include "nybble/models/families/families.h"
#include "nybble/models/families/qwen_hybrid.h"

namespace nybble {

void record_qwen3_next(const Json& config, const Scope& root) {
  QwenHybrid hybrid = QwenHybrid::read(config);
  hybrid.delta_net.heads.by_key_head = true;
  ExpertSettings experts = hybrid.read_experts();
  experts.renormalize = config["norm_topk_prob"].boolean_or(true);
  const std::vector<bool> sparse = read_sparse_layers(config, hybrid.decoder.layers);

  hybrid.record(root, [&](const Scope& layer, int64_t index, Value input) {
    return sparse[index] ? mix_experts(layer / "mlp", input, experts)
                         : gated_mlp(layer / "mlp", input, read_mlp(config));
  });
}

}  // namespace nybble
