"""Tensor-parallel greedy decoding with distilgpt2, which `transformers` downloads.

`shoal run -n 2 python decode.py [--backend gloo] [--check]`
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch.nn import functional

MODEL = "distilbert/distilgpt2"
Weights = dict[str, torch.Tensor]


class Block:
    """A rank's share of one layer: some heads and some hidden units. Each ends in an all-reduce."""

    def __init__(self, weights: Weights, heads: int, group: dist.ProcessGroup | None) -> None:
        def share(tensor: torch.Tensor, dim: int) -> torch.Tensor:
            parts = tensor.tensor_split(dist.get_world_size(group), dim)
            return parts[dist.get_rank(group)].contiguous()

        self._group = group
        self._head_size = len(weights["ln_1.weight"]) // heads
        self._whole = {name: each for name, each in weights.items() if each.dim() == 1}
        # GPT-2 stores a matrix as (inputs, outputs), with queries, keys and values side by side.
        self._qkv = [
            share(weights[f"attn.c_attn.{kind}"].unflatten(-1, (3, heads, -1)), -2).flatten(-3)
            for kind in ("bias", "weight")
        ]
        self._mix = share(weights["attn.c_proj.weight"].unflatten(0, (heads, -1)), 0).flatten(0, 1)
        self._up = [share(weights[f"mlp.c_fc.{kind}"], -1) for kind in ("bias", "weight")]
        self._down = share(weights["mlp.c_proj.weight"], 0)
        self.past: torch.Tensor | None = None

    def _normalised(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = self._whole[f"{name}.weight"], self._whole[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias)

    def _summed(self, partial: torch.Tensor, name: str) -> torch.Tensor:
        dist.all_reduce(partial, group=self._group)
        return partial + self._whole[f"{name}.c_proj.bias"]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Takes the whole prompt, and afterwards one token at a time."""
        qkv = torch.addmm(self._qkv[0], self._normalised(x, "ln_1"), self._qkv[1])
        qkv = qkv.view(len(x), 3, -1, self._head_size).permute(1, 2, 0, 3)
        self.past = qkv[1:] if self.past is None else torch.cat([self.past, qkv[1:]], 2)
        heard = functional.scaled_dot_product_attention(qkv[0], *self.past, is_causal=len(x) > 1)
        x = x + self._summed(heard.transpose(0, 1).flatten(1) @ self._mix, "attn")
        hidden = torch.addmm(self._up[0], self._normalised(x, "ln_2"), self._up[1])
        return x + self._summed(functional.gelu(hidden, approximate="tanh") @ self._down, "mlp")


class Gpt2:
    """Each rank scores a part of the vocabulary, and the ranks compare only their best."""

    def __init__(self, weights: Weights, heads: int, group: dist.ProcessGroup | None = None):
        def layer(prefix: str) -> Weights:
            return {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}

        layers = sum(name.endswith("ln_1.weight") for name in weights)
        self._blocks = [Block(layer(f"h.{index}."), heads, group) for index in range(layers)]
        self._tokens, self._positions = weights["wte.weight"], weights["wpe.weight"]
        self._norm = weights["ln_f.weight"], weights["ln_f.bias"]
        self._group = group
        parts = self._tokens.tensor_split(dist.get_world_size(group))
        self._vocabulary = parts[dist.get_rank(group)]
        self._first_token = sum(map(len, parts[: dist.get_rank(group)]))

    def _best_token(self, x: torch.Tensor) -> int:
        score, token = (self._vocabulary @ functional.layer_norm(x, x.shape, *self._norm)).max(0)
        own = torch.stack([score.double(), token.double() + self._first_token])
        best = own.new_empty(dist.get_world_size(self._group), 2)
        dist.all_gather(list(best), own, self._group)
        return int(best[best[:, 0].argmax(), 1])

    @torch.inference_mode()  # type: ignore[misc]
    def generate(self, prompt: list[int], count: int) -> list[int]:
        for block in self._blocks:
            block.past = None
        tokens, seen = list(prompt), 0
        for _ in range(count):
            x = self._tokens[tokens[seen:]] + self._positions[seen : len(tokens)]
            for block in self._blocks:
                x = block(x)
            seen = len(tokens)
            tokens.append(self._best_token(x[-1]))
        return tokens[len(prompt) :]


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="shoal")
    parser.add_argument("--prompt", default="A shoal of fish moves as one, because")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--check", action="store_true", help="compare with `transformers` alone")
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    whole = AutoModelForCausalLM.from_pretrained(MODEL)
    model = Gpt2(whole.transformer.state_dict(), whole.config.n_head)
    prompt = tokenizer.encode(arguments.prompt)
    model.generate(prompt, 2)
    start = time.perf_counter()
    tokens = model.generate(prompt, arguments.tokens)
    rate = len(tokens) / (time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(f"{tokenizer.decode(prompt + tokens)}\n\n{rate:.1f} tokens a second")
        if arguments.check:
            with torch.inference_mode():
                logits = whole(torch.tensor([prompt + tokens[:-1]])).logits[0]
            if logits[len(prompt) - 1 :].argmax(1).tolist() != tokens:
                raise SystemExit("The tokens differ from those of one process.")
            print("The tokens are those of one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
