"""Tensor-parallel distilgpt2: one call shards the model, and `generate` runs as it is.

`shoal run -n 3 python sharded_gpt2.py [--check]` needs `transformers`, which downloads the model.
"""

import argparse
import time

import shoal
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="shoal")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--check", action="store_true", help="compare with `transformers` alone")
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    shoal.parallelize(model, shoal.Mesh((dist.get_world_size(),), ("tp",)))

    prompt = torch.tensor([tokenizer.encode(arguments.prompt)])
    greedy = {"max_new_tokens": arguments.tokens, "do_sample": False, "eos_token_id": None}
    start = time.perf_counter()
    tokens = model.generate(prompt, **greedy)
    rate = arguments.tokens / (time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(f"{tokenizer.decode(tokens[0])}\n\n{rate:.1f} tokens a second")
        if arguments.check:
            alone = AutoModelForCausalLM.from_pretrained(MODEL)
            if not torch.equal(tokens, alone.generate(prompt, **greedy)):
                raise SystemExit("The tokens differ from those of `transformers`.")
            print("The tokens are those of `transformers` in one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
