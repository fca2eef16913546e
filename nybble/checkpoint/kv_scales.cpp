#include "nybble/checkpoint/kv_scales.h"

#include <algorithm>
#include <cmath>

#include "nybble/checkpoint/stored_weights.h"
#include "nybble/core/error.h"

namespace nybble {
namespace {

// The greatest of one for each head suits them all.
float take_greatest(TensorStore& store, const std::string& name, int64_t kv_heads) {
  const Tensor& tensor = store.take(name);
  const std::vector<float> scales = take_floats(store, name, tensor.shape);
  require(scales.size() == 1 || std::ssize(scales) == kv_heads, store.where(name), " has shape ",
          describe_shape(tensor.shape), ", but must hold one value, or one for each KV head");
  for (const float scale : scales) {
    require(std::isnormal(scale) && scale > 0, store.where(name), " is ", scale,
            ", which is not a usable KV cache scale");
  }
  return std::ranges::max(scales);
}

}  // namespace

float take_kv_scale(TensorStore& store, const std::string& attention, char letter, int64_t kv_heads) {
  const std::string projection = concat(attention, letter, "_proj.");
  const std::string bias = concat(projection, letter, "_bias");
  require(store.find(bias) == nullptr, store.where(bias),
          " means that the scales are for an affine KV cache, which is not supported");
  for (const std::string& name : {concat(projection, letter, "_scale"),  // ModelOpt
                                  concat(attention, letter, "_scale"),   // compressed-tensors and fp8
                                  projection + "output_scale",           // their older releases
                                  attention + "kv_scale"}) {             // the oldest fp8: one for both
    if (store.find(name) != nullptr) return take_greatest(store, name, kv_heads);
  }
  return 1;
}

}  // namespace nybble
