"""Tensor-parallel greedy decoding with SmolLM2-135M, which `transformers` downloads.

`shoal run -n 2 python decode.py [--backend gloo] [--check]`
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import shoal.fused
import shoal.ops
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

MODEL = "HuggingFaceTB/SmolLM2-135M"


def own_share(count: int) -> Tensor:
    """This rank's indices among `count`, which need not divide evenly."""
    return torch.arange(count).tensor_split(dist.get_world_size())[dist.get_rank()]


def normalised(x: Tensor, norm: Any) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


class Plain:
    """Ends each half of a layer with an all-reduce, and then PyTorch's own addition and norm."""

    def __init__(self, all_reduce: Callable[[Tensor], object]) -> None:
        self.all_reduce = all_reduce

    def sum_and_normalise(self, part: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        self.all_reduce(part)
        total = part.add_(residual)
        return normalised(total, norm), total


class Fused(Plain):
    """Does all three in one call."""

    def __init__(self) -> None:
        super().__init__(shoal.ops.all_reduce_)

    def sum_and_normalise(self, part: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
        return shoal.fused.all_reduce_add_rms_norm(
            part, residual, norm.weight, norm.variance_epsilon, out=part, sum_out=residual
        )


class Layer:
    """A rank's share of one layer: some heads and some hidden units."""

    def __init__(self, layer: Any) -> None:
        def by_head(weight: Tensor, heads: Tensor) -> Tensor:
            return weight.detach().unflatten(0, (-1, self._head_size))[heads].flatten(0, 1)

        attention, mlp = layer.self_attn, layer.mlp
        self._head_size = attention.head_dim
        heads = own_share(attention.config.num_attention_heads)
        # Several heads use one head of keys and values, which two ranks may then both compute.
        shared, self._shared_of = (heads // attention.num_key_value_groups).unique(False, True)
        self._counts = len(heads), len(shared), len(shared)
        queries = by_head(attention.q_proj.weight, heads)
        others = [by_head(each.weight, shared) for each in (attention.k_proj, attention.v_proj)]
        self._qkv = torch.cat([queries, *others])
        self._mix = by_head(attention.o_proj.weight.t(), heads).t().contiguous()
        units = own_share(mlp.intermediate_size)
        self._up = torch.cat([mlp.gate_proj.weight[units], mlp.up_proj.weight[units]]).detach()
        self._down = mlp.down_proj.weight.detach()[:, units].contiguous()
        self.past: Tensor | None = None

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Takes the whole prompt, and afterwards one token at a time."""

        def rotated(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return heads * cos + torch.cat([-high, low], -1) * sin

        qkv = functional.linear(x, self._qkv)
        q, k, v = qkv.view(len(x), -1, self._head_size).transpose(0, 1).split(self._counts)
        new = torch.stack([rotated(k), v])[:, None, self._shared_of]
        self.past = new if self.past is None else torch.cat([self.past, new], -2)
        attention = functional.scaled_dot_product_attention
        heard = attention(rotated(q)[None], *self.past, is_causal=len(x) > 1)
        return functional.linear(heard[0].transpose(0, 1).flatten(1), self._mix)

    def feed_forward(self, x: Tensor) -> Tensor:
        gate, up = functional.linear(x, self._up).chunk(2, -1)
        return functional.linear(functional.silu(gate) * up, self._down)


class Decoder:
    """A rank's share of a Llama of `transformers`. Each layer takes two all-reduces."""

    def __init__(self, whole: Any) -> None:
        self._layers = [Layer(each) for each in whole.model.layers]
        self._embed, self._rotary = whole.model.embed_tokens, whole.model.rotary_emb
        pairs = [
            (each.input_layernorm, each.post_attention_layernorm) for each in whole.model.layers
        ]
        self._norms = [*(norm for pair in pairs for norm in pair), whole.model.norm]
        self._words = own_share(whole.config.vocab_size)
        self._head = whole.lm_head.weight.detach()[self._words]

    def _best_token(self, x: Tensor, sums: Plain) -> int:
        """Each rank scores a part of the vocabulary, and the ranks compare only their best."""
        score, index = (self._head @ x).max(0)
        best = torch.zeros(dist.get_world_size(), 2)
        best[dist.get_rank()] = torch.stack([score.float(), self._words[index].float()])
        sums.all_reduce(best)
        return int(best[best[:, 0].argmax(), 1])

    @torch.inference_mode()  # type: ignore[misc]
    def generate(self, prompt: list[int], count: int, sums: Plain) -> list[int]:
        for layer in self._layers:
            layer.past = None
        tokens, seen = list(prompt), 0
        for _ in range(count):
            total, norms = self._embed(torch.tensor(tokens[seen:])), iter(self._norms)
            cos, sin = self._rotary(total, torch.arange(seen, len(tokens))[None])
            x = normalised(total, next(norms))
            for layer in self._layers:
                x, total = sums.sum_and_normalise(layer.attend(x, cos, sin), total, next(norms))
                x, total = sums.sum_and_normalise(layer.feed_forward(x), total, next(norms))
            seen = len(tokens)
            tokens.append(self._best_token(x[-1], sums))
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
    sums = Fused() if arguments.backend == "shoal" else Plain(dist.all_reduce)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    whole = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = Decoder(whole)
    prompt = tokenizer.encode(arguments.prompt)
    model.generate(prompt, 2, sums)
    start = time.perf_counter()
    tokens = model.generate(prompt, arguments.tokens, sums)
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
