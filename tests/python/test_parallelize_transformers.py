"""transformers' models, parallelized by their own plans: loading, saving and generating."""

import copy
import runpy
import sys
import warnings
from unittest import mock

import huggingface_hub
import pytest
import shoal
import torch
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from layouts import counting
from ranks import EXAMPLES, on_ranks
from safetensors.torch import save_file
from shoal import DistTensor, parallelize
from torch.testing import assert_close
from transformers import BertForMaskedLM, GPT2LMHeadModel, LlamaForCausalLM, MixtralForCausalLM

transformers.logging.disable_progress_bar()
IDS = torch.arange(12).view(2, 6) * 7 % 37
SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 6, "vocab_size": 37}
DECODER = {"intermediate_size": 40, "num_key_value_heads": 3}
OPTIONS = {
    LlamaForCausalLM: DECODER | {"tie_word_embeddings": True},
    MixtralForCausalLM: DECODER | {"num_local_experts": 11},
    GPT2LMHeadModel: {"bos_token_id": 1, "eos_token_id": 2},
    BertForMaskedLM: {"intermediate_size": 20},
}


def made(kind, **options):
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | OPTIONS[kind] | options)).eval()
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.4)
    return model


def line():
    return shoal.Mesh((dist.get_world_size(),), ("tp",))


def whole(tensor):
    return tensor.full() if isinstance(tensor, DistTensor) else tensor


def assert_same(model, alone):
    state = {key: whole(each) for key, each in model.state_dict().items()}
    assert_close(state, alone.state_dict(), rtol=0, atol=0)
    assert len([*model.parameters()]) == len([*alone.parameters()])
    assert_close(whole(model.eval()(IDS).logits), alone(IDS).logits, rtol=1e-4, atol=1e-4)


def empty(kind, folder, **changes):
    with torch.device("meta"):
        return kind(transformers.AutoConfig.from_pretrained(folder, **changes))


@on_ranks(2)
def test_what_all_ranks_save_loads_in_one_process_and_in_parts(tmp_path):
    for kind in OPTIONS:
        alone, folder = made(kind), tmp_path / kind.__name__
        model = parallelize(copy.deepcopy(alone), line())
        model.tie_weights()
        model.save_pretrained(folder, max_shard_size="9KB")
        assert len([*folder.glob("*.safetensors")]) > 1
        assert_same(kind.from_pretrained(folder), alone)
        model = parallelize(empty(kind, folder), line())
        assert isinstance(model.get_input_embeddings().weight, DistTensor)
        assert_same(model, alone)
        model.to_empty(device="cpu").load_state_dict(alone.state_dict())
        assert_same(model, alone)
    # A conversion that Shoal does not know runs on whole tensors.
    with mock.patch("shoal._parallel.pretrained._LAZY_OPERATIONS", set()):
        model = empty(MixtralForCausalLM, tmp_path / "MixtralForCausalLM")
        assert_same(parallelize(model, line()), made(MixtralForCausalLM))
    with init_empty_weights():
        model = kind(transformers.AutoConfig.from_pretrained(folder))
    assert_same(parallelize(model, line()), alone)
    with pytest.warns(match="stays on the meta device.*has the shape"):
        assert parallelize(empty(kind, folder, vocab_size=5), line()).device.type == "meta"


@on_ranks(1)
def test_weights_come_from_the_cache_unless_their_revision_is_in_doubt(tmp_path):
    huggingface_hub.constants.HF_HUB_CACHE, alone = str(tmp_path), made(LlamaForCausalLM)
    alone.config.name_or_path, snapshots = "some/one", tmp_path / "models--some--one/snapshots"

    def loaded():
        with torch.device("meta"):
            model = LlamaForCausalLM(alone.config)
        return parallelize(model, line())

    assert loaded().device.type == "meta"
    alone.save_pretrained(snapshots / "a")
    assert_same(loaded(), alone)
    alone.config.save_pretrained(snapshots / "b")
    with pytest.warns(match="several revisions"):
        assert loaded().device.type == "meta"


@on_ranks(3)
def test_checkpoints_with_older_names_load(tmp_path):
    def older(key):
        return key.removeprefix("transformer.").replace("LayerNorm.weight", "LayerNorm.gamma")

    for kind in GPT2LMHeadModel, BertForMaskedLM:
        alone, file = made(kind), tmp_path / f"{dist.get_rank()}.safetensors"
        save_file({older(key): x.detach() for key, x in alone.named_parameters()}, file)
        with torch.device("meta"):
            model = kind(alone.config)
        assert_same(parallelize(model, line(), checkpoint=file), alone)


@on_ranks(2)
def test_saving_on_one_rank_alone_is_an_error_on_all(tmp_path):
    model = parallelize(made(LlamaForCausalLM), line())
    with pytest.raises(
        dist.DistError,
        match="Every rank must" if dist.get_rank() else "call save_pretrained together",
    ):
        dist.barrier() if dist.get_rank() else model.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]


@on_ranks(2)
def test_generate_gives_the_tokens_of_one_process_however_the_ranks_were_seeded():
    warnings.filterwarnings("error", "shoal")
    padding = torch.ones_like(IDS)
    padding[0, :2] = 0
    ways = [
        {},
        {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 2.0},
        {"num_beams": 3},
        {"num_beams": 2, "do_sample": True},
        {"cache_implementation": "static"},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 30]},
    ]
    for kind in LlamaForCausalLM, GPT2LMHeadModel:
        alone, model = made(kind), parallelize(made(kind), line())
        for way in ways:
            options = way | {"attention_mask": padding, "max_new_tokens": 5, "pad_token_id": 0}
            torch.manual_seed(3)
            expected = alone.generate(IDS, **options)
            torch.manual_seed(3 + dist.get_rank())
            found = model.generate(IDS, **options)
            assert type(found) is torch.Tensor and torch.equal(found, expected), way
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        model.generate(IDS, cache=cache, max_new_tokens=2)
        assert cache.layers[0].keys.sharding == line().layout(None, "tp", None, None)


@on_ranks(2)
def test_dropout_adds_one_small_collective_to_a_training_step():
    for kind in GPT2LMHeadModel, BertForMaskedLM:
        model, found = parallelize(made(kind), line()), []
        for training in False, True:
            with counting() as received:
                model.train(training)(IDS, labels=IDS).loss.backward()
            found.append(received)
        assert found[1] == [8, *found[0]]


@on_ranks(2)
def test_a_compiled_model_gives_one_processs_gradients():
    alone, model = made(LlamaForCausalLM), parallelize(made(LlamaForCausalLM), line())
    for each in alone, torch.compile(model, backend="eager"):
        each(IDS, labels=IDS).loss.backward()
    assert_close([whole(x.grad) for x in model.parameters()], [x.grad for x in alone.parameters()])


@on_ranks(3)
def test_the_gpt2_example_decodes_as_one_process(tmp_path):
    made(GPT2LMHeadModel).save_pretrained(tmp_path)
    dist.barrier()
    main = runpy.run_path(EXAMPLES / "sharded_gpt2.py")["main"]
    main.__globals__["MODEL"], sys.argv = str(tmp_path), ["example", "--tokens=9", "--check"]
    tokenizer = mock.Mock(encode=lambda text: [3, 30, 17], decode=str)
    with (
        mock.patch.object(dist, "init_process_group"),
        mock.patch.object(transformers.AutoTokenizer, "from_pretrained", return_value=tokenizer),
        mock.patch("builtins.print") as printed,
    ):
        rank = dist.get_rank()
        main()
    assert rank or "are those of `transformers`" in printed.call_args.args[0]
