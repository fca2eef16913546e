#pragma once

#include <string>

#include "nybble/core/device_description.h"
#include "nybble/ops/paged_kv.h"
#include "nybble/ops/slots.h"

namespace nybble {

constexpr int kConvolutionTaps = 4;
constexpr int kConvolutionTail = kConvolutionTaps - 1;
constexpr float kUnitLengthEpsilon = 1e-6F;

// A value head's inputs: its q, k and v, which are convolved, and then its b and a.
struct DeltaHeads {
  int key_heads = 0;
  int value_heads = 0;
  int key_dimension = 0;
  int value_dimension = 0;
  // The projections' columns are all q, k, v, z, and then all b, a. If this is set, as in Qwen3-Next, each of
  // those two lists is repeated for each key head instead. The convolution's order is the same either way.
  bool by_key_head = false;

  // Value heads [h * group(), (h + 1) * group()) use the q and k of key head h.
  [[nodiscard]] NYBBLE_HOST_DEVICE int group() const { return value_heads / key_heads; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int key_width() const { return key_heads * key_dimension; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int value_width() const { return value_heads * value_dimension; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int channels() const { return 2 * key_width() + value_width(); }
  [[nodiscard]] NYBBLE_HOST_DEVICE int projected_width() const {
    return channels() + value_width() + 2 * value_heads;
  }

  [[nodiscard]] NYBBLE_HOST_DEVICE int head_channels() const { return 2 * key_dimension + value_dimension; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int head_inputs() const { return head_channels() + 2; }

  // The convolution's channel for one of a value head's first head_channels() inputs.
  [[nodiscard]] NYBBLE_HOST_DEVICE int channel_of(int head, int input) const {
    const int key_start = head / group() * key_dimension;
    if (input < key_dimension) return key_start + input;
    if (input < 2 * key_dimension) return key_width() + key_start + input - key_dimension;
    return 2 * key_width() + head * value_dimension + input - 2 * key_dimension;
  }

  // The projections' column for any of its inputs.
  [[nodiscard]] NYBBLE_HOST_DEVICE int column_of(int head, int input) const {
    const int key_head = head / group();
    const int member = head % group();
    if (const int gate = input - head_channels(); gate >= 0) {
      return channels() + value_width() +
             (by_key_head ? (2 * key_head + gate) * group() + member : gate * value_heads + head);
    }
    if (!by_key_head) return channel_of(head, input);
    return key_head * 2 * (key_dimension + group() * value_dimension) + input +
           (input < 2 * key_dimension ? 0 : member * value_dimension);
  }

  // The first column of its z.
  [[nodiscard]] NYBBLE_HOST_DEVICE int output_gate_column(int head) const {
    return column_of(head, 2 * key_dimension) + (by_key_head ? group() * value_dimension : value_width());
  }

  bool operator==(const DeltaHeads&) const = default;
};

// Gated DeltaNet, between its projections. For each token and value head, with the state S [value, key]:
//   q, k, v = SiLU(a causal convolution of their inputs);  q and k get unit length, and q is divided by √key
//   S = exp(-rate · softplus(a + bias)) · S;  S += σ(b) · (v - S k) kᵀ
//   output = RMSNorm(S q) · weight · SiLU(z)
struct DeltaRuleOp {
  static constexpr std::string_view kName = "delta_rule";

  DeltaHeads heads;
  float norm_epsilon = 1e-6F;
  int saved_tokens = 0;  // the longest run with a draft; 0 if there are none
  // It takes either a step's short runs or the others, and leaves the rest of the output alone. Short
  // runs read their slots, and take in what they replay, before the kernel ahead has finished.
  bool takes_short_runs = false;

  struct Arguments {
    MatrixView projected;                 // [tokens, projected_width]
    const float* convolution = nullptr;   // [channels, kConvolutionTaps]; the last tap is the token's own
    const float* decay_rates = nullptr;   // [value_heads], exp(A_log)
    const float* decay_biases = nullptr;  // [value_heads]
    const float* norm_weight = nullptr;   // [value_dimension]
    RaggedBatch batch;                    // its page table is not used
    SlotView states;                      // float32 [value_heads, value_dimension, key_dimension]
    // [value_heads, history_rows, history_columns] in the activations' type: a head's inputs for the last
    // kConvolutionTail tokens that the state took in, and then the saved ones. Each value head has its own
    // copy of q and k, so that no head writes what another reads.
    SlotView history;
    MatrixView output;              // [tokens, value_width]
    bool takes_short_runs = false;  // as the operation's

    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t first_sequence() const {
      return takes_short_runs ? 0 : batch.short_runs;
    }
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t sequences() const {
      return takes_short_runs ? batch.short_runs : batch.sequences - batch.short_runs;
    }
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t first_token() const {
      return takes_short_runs ? 0 : batch.short_tokens;
    }
    [[nodiscard]] NYBBLE_HOST_DEVICE int64_t tokens() const {
      return takes_short_runs ? batch.short_tokens : projected.rows - batch.short_tokens;
    }
  };

  [[nodiscard]] NYBBLE_HOST_DEVICE int head_state_size() const {
    return heads.value_dimension * heads.key_dimension;
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE int history_rows() const { return kConvolutionTail + saved_tokens; }
  // Rows start on 16-byte boundaries.
  [[nodiscard]] NYBBLE_HOST_DEVICE int history_columns() const { return (heads.head_inputs() + 7) / 8 * 8; }
  [[nodiscard]] NYBBLE_HOST_DEVICE int head_history_size() const {
    return history_rows() * history_columns();
  }

  // Of one sequence.
  [[nodiscard]] int64_t state_bytes() const {
    return int64_t{heads.value_heads} * head_state_size() * size_of(DType::kFloat32);
  }
  [[nodiscard]] int64_t history_bytes(DType activation_dtype) const {
    return int64_t{heads.value_heads} * head_history_size() * size_of(activation_dtype);
  }

  [[nodiscard]] std::string describe() const;
  void validate_settings() const;  // the part of validate() that needs no arguments
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const DeltaRuleOp&) const = default;
};

}  // namespace nybble
