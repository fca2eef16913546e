#include "nybble/program/fusion.h"

#include <algorithm>
#include <array>
#include <utility>

#include "nybble/ops/attention.h"
#include "nybble/ops/linear.h"
#include "nybble/ops/mhc.h"
#include "nybble/ops/quantize.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

constexpr std::string_view kApartRole = "mhc_post_apart";

// What takes the place of the first `replaced` nodes.
struct Rewrite {
  size_t replaced = 0;
  std::vector<Node> nodes;
};

// `nodes` are the rest of the body, and at least two.
using Rule = std::optional<Rewrite> (*)(Program& program, std::span<const Node> nodes);

bool is_plain_product(const Program& program, const Node& node) {
  const Call<LinearOp>* linear = node.as<LinearOp>();
  return linear != nullptr && node.uses.writes.size() == 1 && linear->op({program.weights}).groups == 1;
}

template <class Element>
void append(std::vector<Element>& list, std::vector<Element> more) {
  list.insert(list.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
}

// Such as q, k and v: one input, one format, and outputs side by side.
std::optional<Rewrite> join_products(Program& program, std::span<const Node> nodes) {
  if (!is_plain_product(program, nodes[0]) || !is_plain_product(program, nodes[1])) return std::nullopt;
  const Uses& first = nodes[0].uses;
  const Uses& second = nodes[1].uses;
  Weight& joined = program[first.weights[0]];
  Weight& added = program[second.weights[0]];
  const Value output = first.writes[0];
  if (first.reads != second.reads ||
      second.writes[0] != output.slice(output.columns, second.writes[0].columns) ||
      joined.stack.format != added.stack.format || joined.stack.bias.empty() != added.stack.bias.empty()) {
    return std::nullopt;
  }
  append(joined.stack.matrices, std::exchange(added.stack.matrices, {}));
  append(joined.stack.uncut, std::exchange(added.stack.uncut, {}));
  append(joined.stack.bias, std::exchange(added.stack.bias, {}));
  append(joined.modules, std::exchange(added.modules, {}));
  joined.stack.calibrated &= added.stack.calibrated;
  return Rewrite{2,
                 {product(nodes[0].role, first.reads[0], first.weights[0],
                          output.slice(0, output.columns + second.writes[0].columns))}};
}

// Nothing else reads gate and up, so they need never be stored.
std::optional<Rewrite> gate_product(Program& program, std::span<const Node> nodes) {
  const Uses& gate_up = nodes[0].uses;
  const Call<SiluAndMulOp>* activation = nodes[1].as<SiluAndMulOp>();
  if (activation == nullptr || !is_plain_product(program, nodes[0]) ||
      nodes[1].uses.reads != gate_up.writes) {
    return std::nullopt;
  }
  program[gate_up.weights[0]].stack.gated = true;
  LinearOp settings;
  settings.activation.limit = activation->op({}).limit;
  return Rewrite{
      2, {product(nodes[0].role, gate_up.reads[0], gate_up.weights[0], nodes[1].uses.writes[0], settings)}};
}

// Every block of the product that takes the norm in repeats it, and with several tokens only a narrow one can
// afford to. The wide one then fetches its weights while the narrow one runs. One token keeps the order,
// since the narrow one then hides behind the wide one.
std::optional<Rewrite> narrow_product_first(Program& program, std::span<const Node> nodes) {
  constexpr int64_t kLeastRatio = 32;
  if (nodes.size() < 3 || nodes[0].as<AddNormOp>() == nullptr || nodes[0].filter.one_token.has_value() ||
      !is_plain_product(program, nodes[1]) || !is_plain_product(program, nodes[2]) ||
      nodes[1].uses.reads != nodes[2].uses.reads ||
      nodes[1].uses.writes[0].columns < kLeastRatio * nodes[2].uses.writes[0].columns) {
    return std::nullopt;
  }
  Rewrite rewrite{3, {nodes[0], nodes[1], nodes[2], nodes[0], nodes[2], nodes[1]}};
  for (size_t index = 0; index < rewrite.nodes.size(); ++index)
    rewrite.nodes[index].filter.one_token = index < 3;
  return rewrite;
}

// The norm's output is still written, since other nodes may read it.
std::optional<Rewrite> norm_into_product(Program& program, std::span<const Node> nodes) {
  const Call<AddNormOp>* norm = nodes[0].as<AddNormOp>();
  if (norm == nullptr || !is_plain_product(program, nodes[1]) ||
      nodes[1].uses.reads[0] != nodes[0].uses.writes[0]) {
    return std::nullopt;
  }
  const Call<LinearOp> fused{[norm = norm->op, linear = nodes[1].as<LinearOp>()->op](const Target& target) {
                               LinearOp op = linear(target);
                               op.norm = norm(target);
                               return op;
                             },
                             [norm = norm->arguments, linear = nodes[1].as<LinearOp>()->arguments](
                                 const LinearOp& op, Frame& frame) {
                               LinearOp::Arguments arguments = linear(op, frame);
                               arguments.norm = norm(op.norm.value_or(AddNormOp{}), frame);
                               return arguments;
                             }};
  return Rewrite{2, {Node(nodes[1].role, fused, nodes[1].filter)}};
}

// In a step that only decodes, one node does the work of RoPE and all the attention nodes after it. In a
// longer run, a token could need a key that another block has yet to write.
std::optional<Rewrite> rope_into_attention(Program& /*program*/, std::span<const Node> nodes) {
  const Call<RopeOp>* rope = nodes[0].as<RopeOp>();
  const Call<AttentionOp>* decode = nodes[1].as<AttentionOp>();
  if (rope == nullptr || decode == nullptr || nodes[0].filter.only_decodes.has_value()) return std::nullopt;
  const auto end = std::find_if(nodes.begin() + 1, nodes.end(),
                                [](const Node& node) { return node.as<AttentionOp>() == nullptr; });
  Rewrite rewrite{static_cast<size_t>(end - nodes.begin()), {nodes.begin(), end}};
  for (Node& node : rewrite.nodes) node.filter.only_decodes = false;
  const Call<AttentionOp> fused{
      [rope = rope->op, decode = decode->op](const Target& target) {
        AttentionOp op = decode(target);
        op.rope = rope(target);
        return op;
      },
      [rope = rope->arguments, decode = decode->arguments](const AttentionOp& op, Frame& frame) {
        AttentionOp::Arguments arguments = decode(op, frame);
        arguments.rope = rope(op.rope.value_or(RopeOp{}), frame);
        return arguments;
      }};
  rewrite.nodes.emplace_back("rope_attention", fused, StepFilter{.only_decodes = true});
  return rewrite;
}

// The new streams are still written. Pre needs nothing else, so it may move ahead of any node that lies
// between the two and also reads them, as a drafter's does.
std::optional<Rewrite> post_into_pre(Program& /*program*/, std::span<const Node> nodes) {
  const Call<MhcPostOp>* post = nodes[0].as<MhcPostOp>();
  if (post == nullptr || nodes[0].role == kApartRole) return std::nullopt;
  const auto next = std::ranges::find_if(nodes, [&](const Node& node) {
    return node.as<MhcPreOp>() != nullptr && node.uses.reads == nodes[0].uses.writes;
  });
  if (next == nodes.end()) return std::nullopt;
  const Call<MhcPreOp>& pre = *next->as<MhcPreOp>();
  const Call<MhcPostPreOp> fused{
      [pre = pre.op](const Target& target) {
        const MhcPreOp op = pre(target);
        return MhcPostPreOp{op.shape, op.settings};
      },
      [post = post->arguments, pre = pre.arguments](const MhcPostPreOp& op, Frame& frame) {
        const MhcPostOp::Arguments first = post({op.shape}, frame);
        const MhcPreOp::Arguments second = pre({op.shape, op.settings}, frame);
        return MhcPostPreOp::Arguments{first, second.weights, second.mixing, second.layer_input};
      }};
  Rewrite rewrite{static_cast<size_t>(next - nodes.begin()) + 1, {Node("mhc_post_pre", fused)}};
  rewrite.nodes.insert(rewrite.nodes.end(), nodes.begin() + 1, next);
  return rewrite;
}

constexpr std::array<Rule, 6> kRules = {post_into_pre,        join_products,     gate_product,
                                        narrow_product_first, norm_into_product, rope_into_attention};

}  // namespace

void keep_mhc_apart(Program& program) {
  for (Node& node : program.body) {
    if (node.as<MhcPostOp>() != nullptr) node.role = kApartRole;
  }
}

// A rule's result may suit the same rule again.
void fuse(Program& program) {
  std::vector<Node>& nodes = program.body;
  for (const Rule rule : kRules) {
    for (size_t index = 0; index + 1 < nodes.size();) {
      std::optional<Rewrite> rewrite = rule(program, std::span(nodes).subspan(index));
      if (!rewrite) {
        ++index;
        continue;
      }
      const auto first = nodes.begin() + static_cast<ptrdiff_t>(index);
      nodes.insert(nodes.erase(first, first + static_cast<ptrdiff_t>(rewrite->replaced)),
                   std::make_move_iterator(rewrite->nodes.begin()),
                   std::make_move_iterator(rewrite->nodes.end()));
    }
  }
}

}  // namespace nybble
