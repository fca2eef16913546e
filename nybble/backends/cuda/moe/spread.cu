// The MoE layer for the fewest tokens on Hopper, as two spread products. As in direct.cu, blocks repeat the
// top-k, one block sums all of a token's experts for its rows, and tokens do not share the weights that they
// read. An empty slot multiplies by the first expert, and its result is dropped.
#include "nybble/backends/cuda/moe/routers.cuh"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/product/spread_ring.cuh"

namespace nybble::cuda {
namespace {

struct Parameters : ProductOperands {
  SpreadShape shape;
  int tokens;
  int outputs = 0;  // strips of the output that a block of the down product takes
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The gated strips are numbered through all assignments, and a block takes a run of them.
struct GatedStrips {
  int expert_strips;
  int first;
  int count;

  __device__ GatedStrips(const Parameters& parameters, int slots)
      : expert_strips(parameters.weight.geometry.strips),
        first(blockIdx.x * parameters.shape.strips),
        count(min(parameters.shape.strips, parameters.tokens * slots * expert_strips - first)) {}

  __device__ int assignment_of(int strip) const {
    return quotient(first + min(strip, count - 1), expert_strips);
  }
  __device__ int in_expert(int strip) const { return first + strip - assignment_of(strip) * expert_strips; }

  // The notes have the experts of the block's assignments.
  __device__ ptx::SharedAddress expert_note(int assignment) const {
    return spread_memory(kSpreadNotes) + (assignment - assignment_of(0)) * 4;
  }
};

#endif

// Writes activated [assignments, width].
template <class Tile, class Router>
__global__ void spread_gate_up_kernel(const __grid_constant__ Parameters parameters,
                                      const __grid_constant__ Router router) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The down product takes about as long to start and route as memory does to read so many stages.
  constexpr int kDownLead = 10;
  if (only_takes_room()) return;
  const WeightView& weight = parameters.weight;
  const SpreadShape& shape = parameters.shape;
  const GatedStrips strips(parameters, router.slots());
  int threads = loading_threads();
  initialize_ring(shape);

  if (copies_weights()) {
    ptx::SharedAddress note = strips.expert_note(strips.assignment_of(lane_index()));
    const std::byte* in_first_expert = weight.strip(0, strips.in_expert(lane_index()));
    int64_t expert_bytes = weight.geometry.strip_offset(1, 0);
    settle(note, in_first_expert, expert_bytes, threads);
    // This comes after the others' wait, as it must: the down kernel reads the logits before its own.
    meet<SpreadMeeting::kInput>(threads + 32);
    return copy_strips<Tile::kFormat>(shape, weight.geometry.strip_bytes, strips.count,
                                      in_first_expert + in_shared<int>(note) * expert_bytes,
                                      {.next_kernel_lead = kDownLead});
  }

  // The last loading warps route, since the first ones have the input to copy.
  const auto token_of = [&](int assignment) { return quotient(assignment, router.slots()); };
  const int last_assignment = strips.assignment_of(strips.count);
  int routed = strips.assignment_of(0) + (threads - 1 - threadIdx.x) / 32;
  int token = token_of(routed);
  int slot = routed - token * router.slots();
  ptx::SharedAddress note = strips.expert_note(routed);
  settle(routed, token, slot, note, threads);
  const int first_token = token_of(strips.assignment_of(0));
  PlainInput input(shape, weight.geometry, parameters.input + first_token * parameters.input_stride,
                   parameters.input_stride, token_of(last_assignment) + 1 - first_token);
  SpreadMultiplier<Tile> multiplier(weight, shape, strips.count);
  ptx::wait_for_previous_kernel();

  input.start_copies();
  if (routed <= last_assignment) {
    const int expert = router.expert_of(token, slot);
    if (lane_index() == slot) in_shared<int>(note) = is_empty_slot<Router>(expert) ? 0 : expert;
  }
  ptx::wait_for_copies<0>();
  meet<SpreadMeeting::kInput>(threads + 32);

  // This much hides behind the first weights' latency.
  const int strip = threadIdx.x / kStripRows;
  const int assignment = strips.assignment_of(strip);
  const RowPlace place = own_row(strips.in_expert(strip));
  const int column = weight.geometry.output_of(place);
  const bool exists = strip < strips.count && column < weight.geometry.outputs;
  const RowFinish finish =
      exists ? weight.row_finish(in_shared<int>(strips.expert_note(assignment)), place) : RowFinish{};
  const OutputPlace<typename Tile::Element> output(parameters.output, assignment, column,
                                                   exists && place.half == 0);
  ptx::SharedAddress sums = sums_address(min(strip, strips.count - 1), threadIdx.x % kStripRows);
  settle(sums);
  const int own_offset = (token_of(strips.assignment_of(lane_index())) - first_token) * shape.row_bytes;

  multiplier.multiply([&](int index) { return __shfl_sync(kAllLanes, own_offset, index); });
  meet<SpreadMeeting::kSums>(threads);
  if (threadIdx.x / 32 * 32 < strips.count * kStripRows)
    output.store(activated_with_up(parameters.activation, finish(total_at(sums))));
#endif
}

// A block takes a few strips of the output, each for every assignment. The notes have the tokens' slots. It
// has no warp to spare, so the last one also finishes rows.
template <class Tile, class Router>
__global__ void spread_down_kernel(const __grid_constant__ Parameters parameters,
                                   const __grid_constant__ Router router) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Element = typename Tile::Element;
  const WeightView& weight = parameters.weight;
  const SpreadShape& shape = parameters.shape;
  const int assignments = parameters.tokens * router.slots();
  const int first_output = blockIdx.x * parameters.outputs;
  const int outputs = min(parameters.outputs, weight.geometry.strips - first_output);
  Slot* slots = &in_shared<Slot>(spread_memory(kSpreadNotes));
  if (const int token = kSpreadWarps - 1 - warp_index(); token < parameters.tokens) {
    const Slot slot = router.route(token);
    if (lane_index() < router.slots()) slots[token * router.slots() + lane_index()] = slot;
  }
  // Lane s speaks for the block's strip s.
  const int own_output = quotient(lane_index(), assignments);
  const int own_assignment = lane_index() - own_output * assignments;
  initialize_ring(shape);
  if (copies_weights()) {
    copy_strips<Tile::kFormat>(shape, weight.geometry.strip_bytes, outputs * assignments,
                               weight.strip(max(slots[own_assignment].expert, 0), first_output + own_output));
  }

  // A run of lanes, with one for each slot, finishes each row for each token.
  const int run_bits = 32 - __clz(router.slots() - 1);
  const int slot_index = threadIdx.x & ((1 << run_bits) - 1);
  const int row = (threadIdx.x >> run_bits) % kStripRows;
  const int output_and_token = (threadIdx.x >> run_bits) / kStripRows;
  const int output_index = quotient(output_and_token, parameters.tokens);
  const int token = output_and_token - output_index * parameters.tokens;
  const RowPlace place{first_output + output_index, row / 8, row % 8};
  const int column = weight.geometry.output_of(place);
  const bool exists =
      output_index < outputs && column < weight.geometry.outputs && slot_index < router.slots();
  const Slot slot = exists ? slots[token * router.slots() + slot_index] : Slot{kNoExpert, 0};
  const RowFinish finish = slot.expert != kNoExpert ? weight.row_finish(slot.expert, place) : RowFinish{};
  float shared_term = 0;  // like the logits, it was complete before the gate and up kernel let this one start
  if constexpr (!Router::kFillsEverySlot) {
    if (exists) shared_term = router.shared.template term<Element>(token, column);
  }
  const OutputPlace<Element> output(parameters.output, token, column, exists && slot_index == 0);
  ptx::SharedAddress sums = sums_address(exists ? output_and_token * router.slots() + slot_index : 0, row);
  settle(sums);

  if (!copies_weights()) {
    SpreadMultiplier<Tile> multiplier(weight, shape, outputs * assignments);
    PlainInput input(shape, weight.geometry, parameters.input, parameters.input_stride, assignments);
    int own_offset = own_assignment * shape.row_bytes;
    settle(own_offset);
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();  // any sooner, and its weights would hold up the gated ones
    input.load();
    meet<SpreadMeeting::kInput>(kSpreadThreads - 32);
    multiplier.multiply([&](int index) { return __shfl_sync(kAllLanes, own_offset, index); });
  }
  meet<SpreadMeeting::kSums>(kSpreadThreads);
  float value = slot.expert != kNoExpert ? slot.weight * finish(total_at(sums)) : 0;
#pragma unroll 1
  for (int distance = 1; distance < router.slots(); distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  output.store(value + shared_term);
#endif
}

}  // namespace

void launch_spread_moe(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const DType dtype = arguments.input.dtype;
  const auto tokens = static_cast<int>(arguments.tokens());
  const SpreadMoeShape shape = SpreadMoeShape::of(op, tokens, *context.device);
  const MatrixView activated = MatrixView::dense(context.workspace, dtype, tokens * op.slots(), op.width());
  const Parameters gate_up{ProductOperands::of(arguments.gate_up, arguments.input, activated, op.activation),
                           shape.gate_up, tokens};
  const Parameters down{ProductOperands::of(arguments.down, activated, arguments.output, {}), shape.down,
                        tokens, shape.outputs};
  // Both of the down product's neighbours are spread by their registers, so it is by its shared memory.
  const int64_t down_bytes =
      std::max<int64_t>(shape.down.shared_bytes, lone_block_shared_bytes(*context.device));
  with_router(op, arguments, [&]<class Router>(const Router& router) {
    with_expert_tile_type(arguments.gate_up, dtype, [&]<class Tile>(Tile) {
      const auto kernel = spread_gate_up_kernel<Tile, Router>;
      launch(kernel, {dim3(shape.gate_up_blocks), lone_block_threads(kernel), shape.gate_up.shared_bytes},
             context, gate_up, router);
    });
    with_expert_tile_type(arguments.down, dtype, [&]<class Tile>(Tile) {
      launch(spread_down_kernel<Tile, Router>, {dim3(shape.down_blocks), kSpreadThreads, down_bytes}, context,
             down, router);
    });
  });
}

}  // namespace nybble::cuda
