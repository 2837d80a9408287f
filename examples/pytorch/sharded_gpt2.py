"""Tensor-parallel distilgpt2, as ordinary torch code on weights that have layouts.

`shoal run -n 3 python sharded_gpt2.py [--check]` needs `transformers`, which downloads the model.
"""

import argparse
import time

import shoal
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

MODEL = "distilbert/distilgpt2"
Weights = dict[str, Tensor]
Cache = dict[str, tuple[Tensor, Tensor]]


def shard(weights: Weights, heads: int, mesh: shoal.Mesh) -> Weights:
    """The only part that knows of ranks. GPT-2 stores a matrix as (inputs, outputs)."""
    width, ranks = len(weights["ln_f.weight"]), len(mesh.ranks)
    by_head = [heads * rank // ranks * (width // heads) for rank in range(1, ranks)]
    # Queries, keys and values lie side by side, and each rank takes the same heads of all three.
    fused = {-1: [width] * 3}
    fused_cuts = {-1: [part * width + cut for part in range(3) for cut in by_head]}
    layouts = {
        "wte.weight": mesh.layout("tp", None),
        "attn.c_attn.weight": mesh.layout(None, "tp", segments=fused, cuts=fused_cuts),
        "attn.c_attn.bias": mesh.layout("tp", segments=fused, cuts=fused_cuts),
        "attn.c_proj.weight": mesh.layout("tp", None, cuts={0: by_head}),
        "mlp.c_fc.weight": mesh.layout(None, "tp"),
        "mlp.c_fc.bias": mesh.layout("tp"),
        "mlp.c_proj.weight": mesh.layout("tp", None),
    }

    def layout(name: str) -> shoal.Layout:
        replicated = mesh.layout(*[None] * weights[name].ndim)
        return layouts.get(name.split(".", 2)[-1] if name.startswith("h.") else name, replicated)

    return {name: shoal.distribute(whole, layout(name)) for name, whole in weights.items()}


def summed(x: Tensor) -> Tensor:
    """Partial sums become whole on every rank."""
    if isinstance(x, shoal.DistTensor):
        return x.redistribute(x.sharding.mesh.layout(None, None))
    return x


class Gpt2:
    """Runs on plain tensors and on distributed ones alike."""

    def __init__(self, weights: Weights, heads: int) -> None:
        self._weights, self._heads = weights, heads
        self._layers = [name.removesuffix(".ln_1.bias") for name in weights if "ln_1.bias" in name]

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias)

    def _dense(self, x: Tensor, name: str) -> Tensor:
        return torch.addmm(self._weights[f"{name}.bias"], x, self._weights[f"{name}.weight"])

    def _attention(self, x: Tensor, name: str, cache: Cache) -> Tensor:
        parts = self._dense(x, f"{name}.c_attn").split(x.shape[1], dim=1)
        q, k, v = (part.view(len(x), self._heads, -1).transpose(0, 1) for part in parts)
        if name in cache:
            k, v = torch.cat([cache[name][0], k], 1), torch.cat([cache[name][1], v], 1)
        cache[name] = k, v
        heard = functional.scaled_dot_product_attention(q, k, v, is_causal=len(x) > 1)
        return self._dense(heard.transpose(0, 1).flatten(1), f"{name}.c_proj")

    def logits(self, tokens: list[int], cache: Cache) -> Tensor:
        """Of the next token. Takes the whole prompt, and afterwards one token at a time."""
        seen = next((keys.shape[1] for keys, _ in cache.values()), 0)
        table = self._weights["wte.weight"]
        # No operator may move a tensor unasked.
        with shoal.policy("merge"):
            x = summed(functional.embedding(torch.tensor(tokens), table))
            x = x + self._weights["wpe.weight"][seen : seen + len(tokens)]
            for name in self._layers:
                x = x + summed(
                    self._attention(self._norm(x, f"{name}.ln_1"), f"{name}.attn", cache)
                )
                hidden = self._dense(self._norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
                hidden = functional.gelu(hidden, approximate="tanh")
                x = x + summed(self._dense(hidden, f"{name}.mlp.c_proj"))
            return table @ self._norm(x[-1], "ln_f")

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Greedily. The logits stay sharded, and the ranks compare only their best."""
        cache: Cache = {}
        tokens: list[int] = []
        with torch.inference_mode(), shoal.policy("merge"):
            for _ in range(count):
                best = torch.topk(self.logits(tokens[-1:] or prompt, cache), 5)
                tokens.append(int(best.indices[0]))
        return tokens


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="shoal")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--check", action="store_true", help="compare with `transformers` alone")
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    whole = AutoModelForCausalLM.from_pretrained(MODEL)
    mesh, heads = shoal.Mesh((dist.get_world_size(),), ("tp",)), whole.config.n_head
    model = Gpt2(shard(whole.transformer.state_dict(), heads, mesh), heads)
    prompt = tokenizer.encode(arguments.prompt)
    start = time.perf_counter()
    tokens = model.generate(prompt, arguments.tokens)
    rate = len(tokens) / (time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(f"{tokenizer.decode(prompt + tokens)}\n\n{rate:.1f} tokens a second")
        if arguments.check:
            alone = whole.generate(
                torch.tensor([prompt]),
                max_new_tokens=len(tokens),
                do_sample=False,
                eos_token_id=None,
            )
            if alone[0].tolist() != prompt + tokens:
                raise SystemExit("The tokens differ from those of `transformers`.")
            print("The tokens are those of `transformers` in one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
