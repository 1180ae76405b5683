"""The backbone in ONNX's operators.

Tokens stay flat, [B, H·W, C]. Padding, shifting and partitioning are one gather, by an index that
the graph works out from the image's size, once for all the blocks of a stage.
"""

from typing import Any, NamedTuple

from swin_mm.backbone import SwinBackbone
from swin_mm.engine.export.layers import apply, pad_to_multiple, resize
from swin_mm.engine.export.net import INT, Net, Value
from swin_mm.ops.windows import MASKED_LOGIT


class _Grid(NamedTuple):
    height: Value
    width: Value


class _Windows(NamedTuple):
    tokens: Value  # [windows, window²]: the token in each slot
    slots: Value  # [H·W]: the slot of each token
    mask: Value | None  # [windows, 1, window², window²]


def feature_maps(net: Net, backbone: Any, images: Value) -> list[Value]:
    if type(backbone) is not SwinBackbone:
        net.refuse(backbone, f"is {type(backbone).__name__}, and export needs SwinBackbone")
    x, grid = _embed(net, backbone, images)
    maps = []
    last = max(backbone.out_indices)
    stages: Any = backbone.stages[: last + 1]
    for index, stage in enumerate(stages):
        layouts = dict.fromkeys((block.attn.window, block.attn.shift) for block in stage.blocks)
        windows = {layout: _windows(net, grid, *layout) for layout in layouts}
        for block in stage.blocks:
            layout = windows[block.attn.window, block.attn.shift]
            x = x + _attend(net, block.attn.w_msa, apply(net, block.norm1, x), layout)
            x = x + apply(net, block.ffn.layers, apply(net, block.norm2, x))
        if index in backbone.out_indices:
            normed = apply(net, backbone.get_submodule(f"norm{index}"), x)
            shape = net.vector(0, backbone.num_features[index], *grid)
            maps.append(net.Reshape(net.Transpose(normed, perm=[0, 2, 1]), shape))
        if index < last:
            x, grid = _merge(net, stage.downsample, x, grid)
    return maps


def _embed(net: Net, backbone: Any, images: Value) -> tuple[Value, _Grid]:
    def as_tokens(x: Value) -> Value:
        return net.Transpose(net.Reshape(x, [0, 0, -1]), perm=[0, 2, 1])

    embedding = backbone.patch_embed
    patches = apply(net, embedding.projection, pad_to_multiple(net, images, embedding.patch))
    x = apply(net, embedding.norm, as_tokens(patches))
    if (table := backbone.absolute_pos_embed) is not None:
        as_map = table.mT.unflatten(2, backbone.pretrain_grid)
        positions = net.weight(backbone, "absolute_pos_embed", as_map)
        x = x + as_tokens(resize(net, positions, patches, "bicubic"))
    return x, _Grid(*net.size(patches))


def _attend(net: Net, attention: Any, x: Value, windows: _Windows) -> Value:
    channels = attention.proj.in_features
    by_head = [0, 0, 0, attention.heads, channels // attention.heads]
    qkv = apply(net, attention.qkv, _take(net, x, windows.tokens))
    q, k, v = (net.Reshape(t, by_head) for t in net.Split(qkv, axis=3, num_outputs=3, _outputs=3))
    q, v = (net.Transpose(t, perm=[0, 1, 3, 2, 4]) for t in (q, v))  # [B, windows, heads, slots, d]
    logits = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 4, 2])) * float(attention.scale)
    logits = logits + net.weight(attention, "position_bias", attention.position_bias())
    if windows.mask is not None:
        logits = logits + windows.mask
    attended = net.Transpose(net.MatMul(net.Softmax(logits), v), perm=[0, 1, 3, 2, 4])
    in_order = net.Gather(net.Reshape(attended, [0, -1, channels]), windows.slots, axis=1)
    return apply(net, attention.proj, in_order)


def _windows(net: Net, grid: _Grid, window: int, shift: int) -> _Windows:
    sources, targets, counts = [], [], []
    for side in grid:
        counts.append((side + (window - 1)) / window)
        padded = counts[-1] * window
        sources.append(net.Reshape(net.Mod(net.count_to(padded) + shift, padded), [-1, window]))
        targets.append(net.Mod(net.count_to(side) - shift, padded))

    y, x = net.Unsqueeze(targets[0], [1]), targets[1]
    which_window = y / window * counts[1] + x / window
    slots = (which_window * window + net.Mod(y, window)) * window + net.Mod(x, window)
    rows, columns = _cross(net, *sources)
    mask = None
    if shift:  # the first rows and columns wrap round, and are kept apart from those they meet
        top, left = (net.Cast(net.Less(lines, shift), to=INT) for lines in (rows, columns))
        regions = net.Reshape(top * 2 + left, [-1, 1, 1, window**2])
        is_same = net.Equal(regions, net.Transpose(regions, perm=[0, 1, 3, 2]))
        mask = net.Where(is_same, 0.0, MASKED_LOGIT)
    return _Windows(_tokens_at(net, grid, rows, columns, window), net.Reshape(slots, [-1]), mask)


def _merge(net: Net, merging: Any, x: Value, grid: _Grid) -> tuple[Value, _Grid]:
    merged = _Grid(*((side + (merging.stride - 1)) / merging.stride for side in grid))
    starts = (net.Unsqueeze(net.count_to(side) * merging.stride, [1]) for side in merged)
    pairs = (net.Add(start, [0, 1]) for start in starts)
    cells = _take(net, x, _tokens_at(net, grid, *_cross(net, *pairs), 2))
    # OpenMMLab's order: channel, then row, then column.
    shape = [0, 0, merging.reduction.in_features]
    cells = net.Reshape(net.Transpose(cells, perm=[0, 1, 3, 2]), shape)
    return apply(net, merging.reduction, apply(net, merging.norm, cells)), merged


def _cross(net: Net, rows: Value, columns: Value) -> tuple[Value, Value]:
    """[R, side] and [C, side], so that they broadcast to squares [R, C, side, side]."""
    return net.Unsqueeze(rows, [1, 3]), net.Unsqueeze(columns, [0, 2])


def _tokens_at(net: Net, grid: _Grid, rows: Value, columns: Value, side: int) -> Value:
    """[squares, side²]. Places outside the grid get the token after the last."""
    is_inside = net.And(net.Less(rows, grid.height), net.Less(columns, grid.width))
    tokens = net.Where(is_inside, rows * grid.width + columns, grid.height * grid.width)
    return net.Reshape(tokens, [-1, side**2])


def _take(net: Net, x: Value, tokens: Value) -> Value:
    """The token after the last is zero."""
    return net.Gather(net.Pad(x, [0, 0, 0, 0, 1, 0]), tokens, axis=1)
