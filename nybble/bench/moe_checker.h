#pragma once

#include <memory>
#include <span>
#include <vector>

#include "nybble/bench/moe_shape.h"

namespace nybble::bench {

// Computes a few rows of a benchmark's output again, on the reference back end, with weight set 0.
class MoeChecker {
 public:
  struct Expected {
    std::vector<float> exact;
    std::vector<float> quantized;  // with FP8 activations; empty unless the layer allows them
  };

  MoeChecker(const MoeOp& op, bool bias);

  // input [rows, hidden] and router_logits [rows, experts] → [rows, hidden]
  Expected expected(std::span<const float> input, std::span<const float> router_logits);

 private:
  std::vector<float> run(Activations activations, std::span<const float> input,
                         std::span<const float> router_logits);

  std::unique_ptr<Device> device_;
  MoeOp op_;
  GeneratedMoeWeights weights_;
};

}  // namespace nybble::bench
