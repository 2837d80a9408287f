"""vLLM's own classes, and its server, run on Shoal's communicator under SHOAL_REPLACE=gloo."""

import contextlib
import functools
import importlib.util
import os
import socket
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import JOB_TIMEOUT, command, fork, statuses
from values import assert_same, noise, reduced
from vllm_server import LOCAL, free_port, serve

LOAD_THE_ENTRY_POINT = """import sys
from importlib.metadata import entry_points
(plug_in,) = entry_points(group="vllm.general_plugins", name="shoal")
before = set(sys.modules)
plug_in.load()()
print(*sorted(set(sys.modules) - before))"""


@pytest.mark.parametrize("setting", [None, "", "nccl"])
def test_the_entry_point_does_nothing_unless_gloo_is_replaced(setting):
    variables = {name: value for name, value in os.environ.items() if name != "SHOAL_REPLACE"}
    if setting is not None:
        variables["SHOAL_REPLACE"] = setting
    imported = command(sys.executable, "-c", LOAD_THE_ENTRY_POINT, env=variables).stdout.split()
    assert imported == ["_shoal_autoload", "_shoal_autoload.vllm"]


@pytest.fixture(scope="module")
def vllm_imported(request, tmp_path_factory):
    """Once for all forked ranks. vLLM changes the environment, which is restored afterwards."""
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    request.getfixturevalue("first_use")
    caches = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm"))}
    with mock.patch.dict(os.environ, LOCAL | caches):
        for name in ("model_executor.layers.linear", "distributed.device_communicators.all2all"):
            importlib.import_module(f"vllm.{name}")
        yield


def in_vllm(tp=1, pp=1, dp=1, setting="gloo", prepare=lambda: None):
    """Makes a test the body of a job whose groups are set up as in vLLM's workers."""

    def run_rank(body, rank, store, port):
        from vllm import distributed, plugins
        from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config

        os.environ.update(SHOAL_REPLACE=setting, VLLM_DIST_IDENT=str(port))
        plugins.load_general_plugins()
        prepare()
        parallel = ParallelConfig(
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            data_parallel_size=dp,
            data_parallel_rank=rank // (tp * pp),
            enable_expert_parallel=dp > 1,
            distributed_executor_backend="mp",
        )
        parallel._data_parallel_master_port_list = [port]
        with set_current_vllm_config(VllmConfig(parallel_config=parallel)):
            own = rank % (tp * pp)
            distributed.init_distributed_environment(tp * pp, own, store, own, "gloo", JOB_TIMEOUT)
            distributed.initialize_model_parallel(tp, pp)
            with torch.no_grad():
                body()
            distributed.get_world_group().barrier()
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()

    def decorate(test):
        @pytest.mark.on_request
        @pytest.mark.usefixtures("vllm_imported")
        @functools.wraps(test)
        def run(**arguments):
            body, port = functools.partial(test, **arguments), free_port()
            with tempfile.TemporaryDirectory() as folder:
                pids = [
                    fork(functools.partial(run_rank, body, rank, f"file://{folder}/store", port))
                    for rank in range(tp * pp * dp)
                ]
                assert statuses(pids, limit=600) == [0] * len(pids)

        return run

    return decorate


def group_for(kind):
    return getattr(sys.modules["vllm.distributed"], f"get_{kind}_group")()


@contextlib.contextmanager
def carried_by(*operators):
    """Requires these operators of Shoal's, and none of `torch.distributed`."""
    with torch.profiler.profile() as profile:
        yield
    names = {event.name for event in profile.events()}
    assert {f"shoal:{name}" for name in operators} <= names, names
    assert not [name for name in names if name.startswith(("c10d::", "_c10d", "gloo:"))]


def compiled_if(is_compiled, function):
    return torch.compile(function, fullgraph=True) if is_compiled else function


eager_and_compiled = pytest.mark.parametrize(
    "is_compiled", [False, True], ids=["eager", "compiled"]
)


def assert_on_vllms_communicator():
    group = group_for("tp")
    assert type(group.device_communicator).__name__ == "CpuCommunicator"
    assert group.device_group._get_backend(torch.device("cpu")).name() == "gloo"
    assert_same(group.all_reduce(noise(group.rank, 9)), noise(0, 9) + noise(1, 9))


@in_vllm(tp=2, setting="")
def test_without_the_setting_vllm_is_unchanged():
    from vllm import envs

    assert_on_vllms_communicator()
    assert "SHOAL_REPLACE" not in envs.compile_factors()
    assert "shoal.vllm" not in sys.modules


@in_vllm(tp=2, prepare=lambda: os.environ.pop("SHOAL_REPLACE"))
def test_a_group_that_stayed_on_gloo_keeps_vllms_communicator():
    from vllm.distributed import init_model_parallel_group

    assert_on_vllms_communicator()
    with pytest.warns(UserWarning, match='group "spare:0" is not Shoal\'s'):
        init_model_parallel_group([[0, 1]], 0, "gloo", group_name="spare")


def offer_vllms_operator():
    """Builds for AVX2 lack it. Any attempt to start this one fails."""
    torch.ops._C.init_shm_manager = mock.Mock(side_effect=AssertionError)


@in_vllm(tp=2, pp=2, prepare=offer_vllms_operator)
def test_shoal_takes_the_place_of_vllms_operator():
    from vllm import envs

    for kind in ("tp", "pp", "ep"):
        communicator = group_for(kind).device_communicator
        assert type(communicator).__name__ == "ShoalCommunicator"
        assert communicator.unique_name == f"{kind}:0"
    assert envs.compile_factors()["SHOAL_REPLACE"] == "gloo"


@pytest.mark.on_request
@pytest.mark.usefixtures("vllm_imported")
@pytest.mark.parametrize("name", ["zen_cpu.ZenCpuPlatform", "interface.UnspecifiedPlatform"])
def test_the_platform_stays_and_only_one_for_cpus_gets_the_communicator(name):
    def body():
        from vllm import platforms, plugins
        from vllm.utils.import_utils import resolve_obj_by_qualname

        os.environ["SHOAL_REPLACE"] = "NCCL, Gloo"
        platforms.current_platform = chosen = resolve_obj_by_qualname(f"vllm.platforms.{name}")()
        plugins.load_general_plugins()
        assert platforms.current_platform is chosen
        assert chosen.get_device_communicator_cls().startswith("shoal.") == ("Zen" in name)

    assert statuses([fork(body)]) == [0]


@eager_and_compiled
@in_vllm(tp=3)
def test_even_collectives(is_compiled):
    group = group_for("tp")
    dims = (0, 1, -1)

    def collectives(tensor):
        gathered = [group.all_gather(tensor, dim) for dim in dims]
        scattered = [group.reduce_scatter(tensor, dim) for dim in dims]
        return [*gathered, *scattered, group.all_reduce(tensor * 2)]

    function = compiled_if(is_compiled, collectives)
    for dtype in (torch.float32, torch.bfloat16):
        inputs = [noise(rank, 9, 6, 3, dtype=dtype).transpose(0, 2) for rank in range(3)]
        total = reduced(inputs)
        expected = [torch.cat(inputs, dim) for dim in dims]
        expected += [total.chunk(3, dim)[group.rank] for dim in dims]
        assert_same(function(inputs[group.rank]), [*expected, total * 2])
        with carried_by("all_gather", "reduce_scatter", "all_reduce"):
            results = function(inputs[group.rank])
        # vLLM's kernels assume it.
        assert all(each.is_contiguous() for each in results[:-1])


@eager_and_compiled
@in_vllm(tp=3)
def test_uneven_collectives(is_compiled):
    group = group_for("tp")

    def collectives(rows, ids, whole, sizes):
        output = whole.new_empty(sizes[group.rank], 5)
        group.reduce_scatterv_into_output(whole, output, 0, sizes)
        return [
            *group.all_gatherv([rows, ids], 0, sizes),
            group.all_gatherv(rows.T, 1, sizes),
            group.reduce_scatterv(whole.T, sizes=sizes),
            output,
        ]

    function = compiled_if(is_compiled, collectives)
    for sizes in ([4, 0, 7], [2, 5, 3], [3, 3, 3]):
        rows = [noise(rank, size, 5, dtype=torch.bfloat16) for rank, size in enumerate(sizes)]
        ids = [noise(rank, size, 2, dtype=torch.int32) for rank, size in enumerate(sizes)]
        wholes = [noise(rank, sum(sizes), 5) for rank in range(3)]
        part = reduced(wholes).split(sizes)[group.rank]
        arguments = rows[group.rank], ids[group.rank], wholes[group.rank], sizes
        expected = [torch.cat(rows), torch.cat(ids), torch.cat(rows).T, part.T, part]
        assert_same(function(*arguments), expected)
    with carried_by("all_gather", "reduce_scatter"):
        function(*arguments)


@eager_and_compiled
@in_vllm(tp=2)
def test_parallel_layers_equal_whole_ones(is_compiled):
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    def loaded(layer, weight):
        layer.weight.weight_loader(layer.weight, weight)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    table, up, down, head = noise(0, 128, 8), noise(1, 12, 8), noise(2, 8, 12), noise(3, 6, 8)
    plain = {"bias": False, "return_bias": False}
    model = torch.nn.Sequential(
        loaded(VocabParallelEmbedding(128, 8), table),
        loaded(ColumnParallelLinear(8, 12, **plain), up),
        torch.nn.ReLU(),
        loaded(RowParallelLinear(12, 8, **plain), down),
        loaded(ColumnParallelLinear(8, 6, gather_output=True, **plain), head),
    )
    function = compiled_if(is_compiled, model)
    for step in (9, 31, 200):
        tokens = torch.arange(0, 128, step)
        assert_same(function(tokens), (table[tokens] @ up.T).relu() @ down.T @ head.T)
    with carried_by("all_reduce", "all_gather"):
        function(tokens)


@in_vllm(tp=2, pp=2)
def test_rooted_calls_count_ranks_within_the_group():
    for group in (group_for("tp"), group_for("pp")):
        inputs = [noise(rank, 4, 6) for rank in group.ranks]
        own = inputs[group.rank_in_group]
        gathered = group.gather(own, dst=1, dim=-1)
        if group.is_last_rank:
            assert_same(gathered, torch.cat(inputs, -1))
            assert_same(group.recv(own.shape, own.dtype), inputs[0])
        else:
            assert gathered is None
            group.send(own)
        assert_same(group.broadcast(own.clone(), src=1), inputs[1])
        swapped = torch.cat([each.chunk(2)[group.rank_in_group] for each in inputs])
        assert_same(group.device_communicator.all_to_all_single(own), swapped)
        assert_same(group.cpu_all_reduce_(own.clone()), reduced(inputs))


@in_vllm(tp=2, pp=2)
def test_a_stage_passes_on_tensors_without_waiting():
    stages, shards = group_for("pp"), group_for("tp")

    def message(step):
        shapes = {"hidden": (300, 512), "odd": (3, 5), "empty": (0, 4)}
        return {name: noise(step, *shape) for name, shape in shapes.items()}

    # vLLM drops these handles, so a send must outlive them.
    for step in range(8 if stages.is_first_rank else 0):
        stages.isend_tensor_dict(message(step) if step % 4 else {}, all_gather_group=shards)
    group_for("world").barrier()
    for step in range(8 if stages.is_last_rank else 0):
        found = stages.recv_tensor_dict(all_gather_group=shards)
        torch.testing.assert_close(found, message(step) if step % 4 else {}, rtol=0, atol=0)


@in_vllm(tp=2, dp=2)
def test_experts_dispatch_and_combine_batches_of_different_sizes():
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import get_forward_context, set_forward_context

    experts, replicas = group_for("ep"), group_for("dp")
    counts = [6, 2]
    with set_forward_context(None, get_current_vllm_config(), counts[replicas.rank_in_group]):
        for group, split, sizes in ((replicas, 1, counts), (experts, 2, [3, 3, 1, 1])):
            batches = [
                [noise(rank, size, 8), noise(rank, size, 2), noise(rank, size, 2).int()]
                for rank, size in zip(group.ranks, sizes, strict=True)
            ]
            outputs = [noise(rank, 8, 8) for rank in group.ranks]
            own = group.rank_in_group
            with get_forward_context().dp_metadata.sp_local_sizes(split):
                with carried_by("all_gather", "reduce_scatter"):
                    dispatched = experts.dispatch(*batches[own], is_sequence_parallel=split > 1)
                    combined = experts.combine(outputs[own], is_sequence_parallel=split > 1)
                assert_same(dispatched, [torch.cat(each) for each in zip(*batches, strict=True)])
                assert_same(combined, reduced(outputs).split(sizes)[own])


@in_vllm(tp=2)
def test_stateless_groups_stay_on_gloo_and_work():
    from vllm.distributed import utils

    group = group_for("tp")
    listener = None if group.rank else socket.create_server(("127.0.0.1", 0))
    port = group.broadcast_object(listener and listener.getsockname()[1])
    stateless = utils.stateless_init_torch_distributed_process_group(
        "127.0.0.1", port, group.rank, 2, "gloo", "spare", listen_socket=listener
    )
    assert stateless._get_backend(torch.device("cpu")).name() == "gloo"
    tensor = noise(group.rank, 9)
    dist.all_reduce(tensor, group=stateless)
    assert_same(group.all_reduce(tensor), (noise(0, 9) + noise(1, 9)) * 2)
    utils.stateless_destroy_torch_distributed_process_group(stateless)


PROMPTS = [
    "A shoal of fish swims in the",
    "The ring passes each slice to the next rank, and",
    "One",
]


@pytest.fixture(scope="module")
def kernels(vllm_imported):
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        pytest.skip("this vLLM was built without its kernels for CPUs, so it cannot serve a model")


@pytest.fixture(scope="module")
def distilgpt2(kernels):
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


def assert_served_by_shoal(served, workers, *names):
    assert len(served.events) == workers
    for events in served.events:
        assert all(events[name] for name in names), events
        assert not [name for name in events if name.startswith("gloo:") or "shm_" in name]


@pytest.mark.on_request
@pytest.mark.parametrize(
    ("options", "workers"),
    [("-tp 2 --enforce-eager", 2), ("-tp 2", 2), ("-tp 2 -pp 2 --enforce-eager", 4)],
    ids=["eager", "compiled", "pipelined"],
)
def test_a_served_model_gives_the_same_tokens(distilgpt2, options, workers, tmp_path):
    run = functools.partial(serve, distilgpt2, PROMPTS, options, folder=tmp_path)
    expected = run(setting="")
    assert not [name for events in expected.events for name in events if "shoal" in name]
    found = run(setting="gloo")
    assert found.tokens == expected.tokens
    torch.testing.assert_close(
        found.log_probabilities, expected.log_probabilities, rtol=0, atol=1e-4
    )
    assert_served_by_shoal(found, workers, "shoal:all_reduce")
    # A token takes two sums in each of six layers, which the stages share.
    least = sum(map(len, found.tokens)) * 12 // (workers // 2)
    assert all(events["shoal:all_reduce"] >= least for events in found.events)
    # These would be calls through `torch.distributed`.
    assert not any(events["c10d::allreduce_"] for events in found.events)


@pytest.mark.on_request
def test_served_experts_on_two_replicas_give_one_workers_tokens(distilgpt2, tmp_path):
    """The reference has one worker, since vLLM's own communicator lacks the uneven collectives."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50257, "hidden_size": 128, "intermediate_size": 128}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    # Large weights let the experts decide the tokens.
    config = MixtralConfig(num_local_experts=4, initializer_range=0.2, **sizes, **counts)
    MixtralForCausalLM(config).save_pretrained(tmp_path / "model")
    run = functools.partial(serve, tmp_path / "model", PROMPTS * 2, folder=tmp_path)
    options = f"--tokenizer={distilgpt2} --enforce-eager"
    expected = run(options, setting="")
    # Each replica has half of every expert. With --enable-expert-parallel, vLLM's kernel crashes.
    options += " -dp 2 --api-server-count=1"
    found = run(options, setting="gloo", at_once=3)
    assert found.tokens == expected.tokens
    torch.testing.assert_close(
        found.log_probabilities, expected.log_probabilities, rtol=0, atol=1e-3
    )
    assert_served_by_shoal(found, 2, "shoal:all_gather", "shoal:reduce_scatter")
