"""The Triton kernels behind `glue`. A pair is one of a token's choices, numbered token · top_k + slot."""

# Triton reads a kernel's annotations as its own types.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def choose(
    logits,
    ids,
    weights,
    ranks,
    counts,
    tokens,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    padded_experts: tl.constexpr,
    padded_top_k: tl.constexpr,
    tile: tl.constexpr,
    alone: tl.constexpr,
):
    """Top-k then softmax for a tile of tokens, and each pair's rank among its expert's."""
    rows = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    columns = tl.arange(0, padded_experts)
    slots = tl.arange(0, padded_top_k)[None, :]
    inside = (rows < tokens) & (columns[None, :] < experts)
    scores = tl.load(logits + rows * experts + columns[None, :], mask=inside, other=-float("inf"))
    best_scores = tl.full((tile, padded_top_k), -float("inf"), tl.float32)
    best_ids = tl.zeros((tile, padded_top_k), tl.int32)
    taken_in = tl.full((tile, padded_experts), -1, tl.int32)  # the slot, for the experts that are chosen
    for slot in tl.static_range(top_k):
        score = tl.max(scores, 1)[:, None]
        expert = tl.min(tl.where(scores == score, columns[None, :], experts - 1), 1)[:, None]
        best_scores = tl.where(slots == slot, score, best_scores)
        best_ids = tl.where(slots == slot, expert, best_ids)
        taken_in = tl.where(inside & (columns[None, :] == expert), slot, taken_in)
        scores = tl.where(columns[None, :] == expert, -float("inf"), scores)

    taken = (taken_in >= 0).to(tl.int32)
    earlier = tl.cumsum(taken, 0) - taken
    sizes = tl.sum(taken, 0)
    if alone:
        tl.store(counts + columns, sizes, mask=columns < experts)
    else:
        earlier += tl.atomic_add(counts + columns, sizes, mask=sizes > 0, sem="relaxed")[None, :]
    tl.store(ranks + rows * top_k + taken_in, earlier, mask=taken_in >= 0)

    pairs = rows * top_k + slots
    real = (rows < tokens) & (slots < top_k)
    powers = tl.exp(best_scores - tl.max(best_scores, 1)[:, None])
    tl.store(ids + pairs, best_ids, mask=real)
    tl.store(weights + pairs, powers / tl.sum(powers, 1)[:, None], mask=real)


@triton.jit(do_not_specialize=["pair_count", "block"])
def place(
    ids,
    weights,
    ranks,
    counts,
    sorted_pairs,
    sorted_weights,
    positions,
    block_experts,
    offsets,
    total,
    pair_count,
    block,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    tile: tl.constexpr,
):
    """The first programs describe an expert each; the others place a tile of pairs each."""
    program = tl.program_id(0)
    lanes = tl.arange(0, tile)
    columns = tl.arange(0, padded_experts)
    sizes = tl.load(counts + columns, mask=columns < experts, other=0)
    padded_sizes = tl.cdiv(sizes, block) * block
    if program < experts:
        start = tl.sum(tl.where(columns < program, padded_sizes, 0))
        size = tl.load(counts + program)
        blocks = tl.cdiv(size, block)
        tl.store(sorted_pairs + start + size + lanes, pair_count, mask=size + lanes < blocks * block)
        first = 0
        while first < blocks:  # Triton's interpreter cannot take a range of run-time length
            tl.store(block_experts + start // block + first + lanes, program, mask=first + lanes < blocks)
            first += tile
        tl.store(offsets + program, start)
        if program == experts - 1:
            tl.store(offsets + experts, start + blocks * block)
            tl.store(total, start + blocks * block)
    else:
        pairs = (program - experts) * tile + lanes
        real = pairs < pair_count
        starts = tl.cumsum(padded_sizes, 0) - padded_sizes
        places = tl.gather(starts, tl.load(ids + pairs, mask=real, other=0), 0)
        places += tl.load(ranks + pairs, mask=real, other=0)
        tl.store(positions + pairs, places, mask=real)
        tl.store(sorted_pairs + places, pairs, mask=real)
        tl.store(sorted_weights + places, tl.load(weights + pairs, mask=real), mask=real)


@triton.jit
def copy_rows(
    source,
    target,
    positions,
    copies: tl.constexpr,
    source_width: tl.constexpr,
    target_width: tl.constexpr,
    tile: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    values = tl.load(source + row * source_width + columns, mask=columns < source_width, other=0.0)
    for copy in tl.static_range(copies):
        position = row if positions is None else tl.load(positions + row * copies + copy).to(tl.int64)
        tl.store(target + position * target_width + columns, values, mask=columns < target_width)


@triton.jit
def activate(
    source,
    target,
    bias,
    row_experts,
    limit,
    slope,
    offset,
    width: tl.constexpr,
    tile: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    gate = tl.load(source + row * 2 * width + columns, mask=inside).to(tl.float32)
    up = tl.load(source + row * 2 * width + width + columns, mask=inside).to(tl.float32)
    if bias is not None:
        biases = bias + tl.load(row_experts + row) * 2 * width + columns
        gate += tl.load(biases, mask=inside).to(tl.float32)
        up += tl.load(biases + width, mask=inside).to(tl.float32)
    gate = tl.minimum(gate, limit)
    up = tl.maximum(tl.minimum(up, limit), -limit)
    tl.store(target + row * width + columns, gate * tl.sigmoid(slope * gate) * (up + offset), mask=inside)


@triton.jit
def combine(
    source,
    target,
    weights,
    positions,
    bias,
    ids,
    top_k: tl.constexpr,
    source_width: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    total = tl.zeros((tile,), tl.float32)
    for slot in tl.static_range(top_k):
        pair = token * top_k + slot
        row = pair if positions is None else tl.load(positions + pair).to(tl.int64)
        values = tl.load(source + row * source_width + columns, mask=inside).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + tl.load(ids + pair) * width + columns, mask=inside).to(tl.float32)
        total += tl.load(weights + pair) * values
    tl.store(target + token * width + columns, total, mask=inside)


@triton.jit(repr=lambda _: "gated")
def activate_interleaved(values, slope, limit):
    """For fusing into a product whose columns alternate between gate and up."""
    gate, up = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    gate = tl.minimum(gate.to(tl.float32), limit)
    return gate * tl.sigmoid(slope * gate) * tl.maximum(tl.minimum(up.to(tl.float32), limit), -limit)
