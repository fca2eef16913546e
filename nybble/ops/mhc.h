// Manifold-constrained hyper-connections, as in DeepSeek-V4. A token's residual is four streams. "Pre"
// collapses them into a sublayer's input, and "post" mixes them with its output.
//
// A residual is [tokens, 4 * hidden], stream after stream. No output may overlap an input.
#pragma once

#include <string>

#include "nybble/core/device_description.h"
#include "nybble/ops/mhc_mixing.h"

namespace nybble {

struct MhcShape {
  int64_t hidden = 0;
  DType dtype = DType::kBFloat16;  // of the residual, and of sublayers' inputs and outputs

  [[nodiscard]] constexpr int64_t residual_columns() const { return kMhcStreams * hidden; }
  // The memory that an operation must pass over: `streams` for each token, and `mixes` rows of projection.
  [[nodiscard]] constexpr int64_t bytes(int64_t tokens, int streams, int mixes) const {
    return tokens * streams * hidden * size_of(dtype) + mixes * residual_columns() * size_of(DType::kFloat32);
  }
  bool operator==(const MhcShape&) const = default;
};

// Like any weights, these must be complete before the previous kernel starts: a GPU fetches them while it
// runs.
struct MhcWeights {
  const float* projection = nullptr;  // [24, 4 * hidden]; the head's is [4, 4 * hidden]
  const float* scales = nullptr;      // [3]; the head's is [1]
  const float* bases = nullptr;       // [24]; the head's is [4]
  // [1, hidden], of any dtype. If it has data, RMSNorm is applied to the collapsed streams once they have
  // been rounded to the residual's dtype.
  MatrixView norm = {};
};

// What pre works out for post, in float32.
struct MhcMixing {
  MatrixView post;         // [tokens, 4]
  MatrixView combination;  // [tokens, 16], source stream by target stream
};

struct MhcPreOp {
  static constexpr std::string_view kName = "mhc_pre";

  MhcShape shape;
  MhcSettings settings = {};

  struct Arguments {
    MatrixView residual;
    MhcWeights weights;
    MhcMixing mixing;        // written
    MatrixView layer_input;  // [tokens, hidden], written

    [[nodiscard]] int64_t tokens() const { return residual.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return shape.bytes(tokens, kMhcStreams + 1, kMhcMixes);
  }
  [[nodiscard]] int64_t bytes_per_decoded_token() const { return bytes(0); }  // its weights
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MhcPreOp&) const = default;
};

// output[target] = post[target] · layer_output + Σ combination[source][target] · residual[source]
struct MhcPostOp {
  static constexpr std::string_view kName = "mhc_post";

  MhcShape shape;

  struct Arguments {
    MatrixView layer_output;  // [tokens, hidden]
    MatrixView residual;
    MhcMixing mixing;
    MatrixView output;  // the new residual

    [[nodiscard]] int64_t tokens() const { return residual.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const { return shape.bytes(tokens, 2 * kMhcStreams + 1, 0); }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MhcPostOp&) const = default;
};

// One sublayer's post, then the next one's pre on the rounded result. It is an operation of its own, so that
// no choice made for those two can affect it.
struct MhcPostPreOp {
  static constexpr std::string_view kName = "mhc_post_pre";

  MhcShape shape;
  MhcSettings settings = {};

  struct Arguments {
    MhcPostOp::Arguments post;
    MhcWeights weights;
    MhcMixing mixing;        // written
    MatrixView layer_input;  // [tokens, hidden], written

    [[nodiscard]] MhcPreOp::Arguments pre() const { return {post.output, weights, mixing, layer_input}; }
    [[nodiscard]] int64_t tokens() const { return post.tokens(); }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return shape.bytes(tokens, 2 * kMhcStreams + 2, kMhcMixes);
  }
  [[nodiscard]] int64_t bytes_per_decoded_token() const { return bytes(0); }  // its weights
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MhcPostPreOp&) const = default;
};

// The collapse after the last layer: pre without its mixing.
struct MhcHeadOp {
  static constexpr std::string_view kName = "mhc_head";

  MhcShape shape;
  MhcSettings settings = {};

  struct Arguments {
    MatrixView residual;
    MhcWeights weights;
    MatrixView output;  // [tokens, hidden]
    // [tokens] rows of the residual to collapse. Null means all of them, in order.
    const int32_t* selected_rows = nullptr;

    [[nodiscard]] int64_t tokens() const { return selected_rows != nullptr ? output.rows : residual.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return shape.bytes(tokens, kMhcStreams + 1, kMhcStreams);
  }
  [[nodiscard]] int64_t bytes_per_decoded_token() const { return bytes(0); }  // its weights
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MhcHeadOp&) const = default;
};

// The middle of pre, for callers who project and collapse by themselves.
struct MhcSinkhornOp {
  static constexpr std::string_view kName = "mhc_sinkhorn";

  MhcSettings settings = {};

  struct Arguments {
    MatrixView mixes;               // [tokens, 24] float32: the projections, over the residual's RMS
    const float* scales = nullptr;  // [3]
    const float* bases = nullptr;   // [24]
    MatrixView pre;                 // [tokens, 4] float32, written
    MhcMixing mixing;               // written

    [[nodiscard]] int64_t tokens() const { return mixes.rows; }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const {
    return 2 * tokens * kMhcMixes * size_of(DType::kFloat32);
  }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const MhcSinkhornOp&) const = default;
};

}  // namespace nybble
