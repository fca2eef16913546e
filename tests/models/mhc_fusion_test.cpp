#include <gmock/gmock.h>

#include "nybble/models/model.h"
#include "nybble/program/fusion.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

using testing::ElementsAre;

Program two_layers() {
  return open_model("deepseek-v4-flash", {.generate_weights = true, .num_hidden_layers = 2}).program;
}

std::vector<std::string_view> fused_roles(Program program) {
  fuse(program);
  std::vector<std::string_view> roles;
  for (const Node& node : program.body) {
    if (node.role.starts_with("mhc") || node.role == "reader") roles.push_back(node.role);
  }
  return roles;
}

TEST(MhcFusion, JoinsEveryBoundaryBetweenSublayers) {
  EXPECT_THAT(fused_roles(two_layers()),
              ElementsAre("mhc_pre", "mhc_post_pre", "mhc_post_pre", "mhc_post_pre", "mhc_post"));
}

TEST(MhcFusion, PassesOverAnotherReaderOfTheStreams) {
  Program program = two_layers();
  const auto post = std::ranges::find(program.body, "mhc_post", &Node::role);
  program.body.insert(post + 1,
                      product("reader", post->uses.writes.front(), WeightId{0}, program.add_value(8)));
  EXPECT_THAT(fused_roles(std::move(program)),
              ElementsAre("mhc_pre", "mhc_post_pre", "reader", "mhc_post_pre", "mhc_post_pre", "mhc_post"));
}

TEST(MhcFusion, ABenchmarkMayLeaveItOut) {
  Program program = two_layers();
  keep_mhc_apart(program);
  const std::vector<std::string_view> roles = fused_roles(std::move(program));
  EXPECT_EQ(roles.size(), 8);
  EXPECT_EQ(std::ranges::count(roles, "mhc_pre"), 4);
}

}  // namespace
}  // namespace nybble
