"""Tiny models of Hugging Face Transformers, loaded sharded, against the same models whole."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICES
from torch.distributed.tensor import DTensor, distribute_tensor

pytest.importorskip("transformers.distributed.expert_parallel", reason="needs Transformers 5.27")

from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import moeferry.transformers

VOCABULARY = 64
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request, pool):
    """Each device gets new processes, in which Transformers starts one process group: NCCL on GPUs.

    The cases share it, since PyTorch 2.11 segfaults when it splits a process's second NCCL world.
    """
    pool.stop()
    yield request.param
    pool.stop()


def compare(folder, device, sizes):
    if device == "cuda":
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())  # Ranks may share a GPU.
    # On a GPU, Transformers would download kernels.
    load = functools.partial(AutoModelForCausalLM.from_pretrained, folder, use_kernels=False)
    whole = load().to(device)
    config = DistributedConfig(ep_implementation="moeferry", **sizes)
    # Transformers would take a GPU whenever PyTorch was built for one.
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device(device)):
        model = load(distributed_config=config)
    exchange = list(moeferry.transformers._first_layers.values())[-1].exchange
    texts = torch.randint(1, VOCABULARY, (config.dp_size, 7), generator=torch.Generator().manual_seed(1))
    texts, mine = texts.to(device), dist.get_rank() // config.tp_size

    # Each batch ends at another step. With one token at a time, some ranks get no rows.
    prompt, options = texts[mine, None, : 3 + mine], {"max_new_tokens": 2 + 2 * mine, "do_sample": False}
    assert model.generate(prompt, **options).tolist() == whole.generate(prompt, **options).tolist()

    whole.train()(texts, labels=texts).loss.backward()
    model.train()(texts[mine, None], labels=texts[mine, None]).loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        actual, expected = ours.grad, theirs.grad
        if isinstance(actual, DTensor):
            part = distribute_tensor(expected, ours.device_mesh, ours.placements, src_data_rank=None)
            actual, expected = actual.redistribute(placements=ours.placements).to_local(), part.to_local()
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, msg=f"{name}: {{}}".format)
    assert exchange.stats().calls > 0
    exchange.close()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *((kind, {"fsdp_size": 4, "ep_size": 4}) for kind in ("qwen3_moe", "gpt_oss")),
        *((kind, {"fsdp_size": 4, "ep_size": 2}) for kind in ("mixtral", "deepseek_v3")),
        ("mixtral", {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(f"{k[:-5]}{n}" for k, n in value.items()),
)
def test_tokens_and_gradients_match_the_whole_model(pool, tmp_path, device, kind, sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON, **MODELS[kind]))
    model.save_pretrained(tmp_path)
    pool.launch(compare, 4, folder=tmp_path, device=device, sizes=sizes)
