"""Times AdamW steps of a Llama in eager f32, for `candle_gpu`, which passes the settings as JSON.

It needs nothing but PyTorch, since it runs on whatever machine has the GPU.
"""

import json
import sys
import time
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

CONFIG = SimpleNamespace(**json.loads(sys.argv[1]))
WIDTH: int = CONFIG.hidden_size
HEAD_WIDTH: int = WIDTH // CONFIG.num_attention_heads


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        key_width = CONFIG.num_key_value_heads * HEAD_WIDTH
        self.attention_norm = nn.RMSNorm(WIDTH, eps=CONFIG.rms_norm_eps)
        self.queries = nn.Linear(WIDTH, WIDTH, bias=False)
        self.keys = nn.Linear(WIDTH, key_width, bias=False)
        self.values = nn.Linear(WIDTH, key_width, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=CONFIG.rms_norm_eps)
        self.gate = nn.Linear(WIDTH, CONFIG.intermediate_size, bias=False)
        self.up = nn.Linear(WIDTH, CONFIG.intermediate_size, bias=False)
        self.down = nn.Linear(CONFIG.intermediate_size, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normal = self.attention_norm(x)
        queries, keys, values = (
            layer(normal).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.queries, self.keys, self.values)
        )
        attended = functional.scaled_dot_product_attention(
            rotate(queries, cos, sin), rotate(keys, cos, sin), values, is_causal=True, enable_gqa=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normal = self.mlp_norm(x)
        change: Tensor = self.down(functional.silu(self.gate(normal)) * self.up(normal))
        return x + change


def main() -> None:
    torch.set_default_device(CONFIG.device)
    table = nn.Embedding(CONFIG.vocab_size, WIDTH)
    blocks = [Block() for _ in range(CONFIG.num_hidden_layers)]
    norm = nn.RMSNorm(WIDTH, eps=CONFIG.rms_norm_eps)
    weights = nn.ModuleList([table, *blocks, norm]).parameters()
    optimizer = torch.optim.AdamW(weights, lr=CONFIG.lr, fused=True)
    tokens = torch.randint(CONFIG.vocab_size, (CONFIG.batch, CONFIG.context + 1))
    frequencies = CONFIG.rope_theta ** (-torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    angles = torch.outer(torch.arange(CONFIG.context), frequencies)
    cos = angles.cos()
    sin = angles.sin()

    def run(steps: int) -> None:
        for _ in range(steps):
            x = table(tokens[:, :-1])
            for block in blocks:
                x = block(x, cos, sin)
            logits = functional.linear(norm(x), table.weight)
            functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        if CONFIG.device == "cuda":
            torch.cuda.synchronize()

    run(CONFIG.warm_up_steps)
    start = time.perf_counter()
    run(CONFIG.steps)
    count = CONFIG.steps * CONFIG.batch * CONFIG.context
    print(json.dumps({"speed": count / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
