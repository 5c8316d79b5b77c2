"""The Swin Transformer block, for (N, H, W, C) maps of any size.

It equals torchvision's block wherever the map is at least a window in size. On the smaller maps of CPU-sized
patches, torchvision pads to a whole window first and spends most of its time on the padding; here the window
shrinks to the map, as in the published network.
"""

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn


class WindowAttention(nn.Module):
    def __init__(self, channels: int, heads: int, window: int, shifted: bool, dropout: float) -> None:
        super().__init__()
        self.heads, self.window, self.shifted = heads, window, shifted
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.dropout = nn.Dropout(dropout)
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * window - 1) ** 2, heads))
        nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        height, width, channels = (int(size) for size in tokens.shape[1:])
        rows, columns = min(self.window, height), min(self.window, width)
        shifts = [self.window // 2 if self.shifted and size > self.window else 0 for size in (height, width)]
        down, across = -(-height // rows), -(-width // columns)
        # Projecting before padding skips the padding's share of the work. A padded token is the bias alone.
        qkv = self.qkv(tokens)
        for axis, missing in ((1, down * rows - height), (2, across * columns - width)):
            if missing:
                shape = [*qkv.shape[:axis], missing, *qkv.shape[axis + 1 :]]
                qkv = torch.cat([qkv, self.qkv.bias.to(qkv.dtype).expand(shape)], dim=axis)
        bias = self._position_bias(rows, columns)
        if any(shifts):
            qkv = qkv.roll([-shift for shift in shifts], dims=(1, 2))
            bias = bias + _seam_mask((down, across), (rows, columns), shifts).to(bias)
        head_size = channels // self.heads
        qkv = qkv.view(-1, down, rows, across, columns, 3, self.heads * head_size).permute(5, 0, 1, 3, 2, 4, 6)
        qkv = qkv.reshape(3, -1, down * across, rows * columns, self.heads, head_size)
        query, key, value = qkv.transpose(3, 4).unbind()
        weights = ((query * head_size**-0.5) @ key.transpose(-2, -1) + bias).softmax(dim=-1)
        attended = (weights @ value).transpose(2, 3).reshape(-1, down, across, rows, columns, channels)
        attended = attended.transpose(2, 3).reshape(-1, down * rows, across * columns, channels)
        if any(shifts):
            attended = attended.roll(shifts, dims=(1, 2))
        return self.dropout(self.proj(attended[:, :height, :width]))

    def _position_bias(self, rows: int, columns: int) -> Tensor:
        cells = torch.arange(rows * columns, device=self.relative_position_bias_table.device)
        code = cells // columns * (2 * self.window - 1) + cells % columns
        centre = len(self.relative_position_bias_table) // 2
        return self.relative_position_bias_table[code[:, None] - code[None] + centre].permute(2, 0, 1)


class SwinBlock(nn.Module):
    def __init__(self, channels: int, heads: int, window: int, shifted: bool, dropout: float, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.attn = WindowAttention(channels, heads, window, shifted, dropout)
        self.mlp = Mlp(channels, 4 * channels, drop=dropout)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens)))
        return tokens + self.drop_path(self.mlp(self.norm2(tokens)))


def _seam_mask(counts: tuple[int, int], window: tuple[int, int], shifts: list[int]) -> Tensor:
    """Keeps apart the opposite borders that rolling brings into one window: (windows, 1, cells, cells)."""
    down, across = (
        (torch.arange(count * size) >= count * size - shift).view(count, size).long()
        for count, size, shift in zip(counts, window, shifts, strict=True)
    )
    regions = (2 * down[:, None, :, None] + across[None, :, None, :]).flatten(0, 1).flatten(1)
    return (regions[:, None, :, None] != regions[:, None, None, :]) * -100.0
