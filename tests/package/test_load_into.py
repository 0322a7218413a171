"""`load_into` and the DCP reader, judged by `from_pretrained` and by torch's own gathering."""

import functools

import accelerate
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import about, assert_same, expected, flip_bit, member_range, source_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from training import build, bytes_read, no_collectives, on_ranks, settings, train, whole_state
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaForCausalLM, OPTForCausalLM

import unshard
from unshard.dcp import StorageReader
from unshard.torch import load_into

OPT = source_of("pytorch/hf-seed-opt-base")
LLAMA = "deepspeed/trainer-llama-zero2-w2"
TOKENS = torch.tensor([[1, 5, 7, 2]])


def on_meta(source, kind=AutoModelForCausalLM, **options):
    with torch.device("meta"):
        return kind.from_config(AutoConfig.from_pretrained(source), **options).eval()


def assert_no_meta(model):
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])


@pytest.fixture
def saved(tmp_path):
    """A torch.save with numbered optimizer state, and what the run went on to do."""
    model, optimizer = build()
    train(model, optimizer, range(2))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    return tmp_path / "run.pt", whole_state(model, optimizer), settings(optimizer), train(model, optimizer, [2, 3])


def test_a_base_model_loads_into_a_meta_model_with_a_head():
    model = on_meta(OPT)
    load_into(model, OPT)
    assert_no_meta(model)
    assert model.lm_head.weight is model.model.decoder.embed_tokens.weight
    assert torch.equal(model(TOKENS).logits, OPTForCausalLM.from_pretrained(OPT)(TOKENS).logits)


def test_the_same_under_fsdp():
    wanted = OPTForCausalLM.from_pretrained(OPT)(TOKENS).logits

    def work(rank):
        model = on_meta(OPT)
        for module in (*model.model.decoder.layers, model):
            fully_shard(module)
        with no_collectives():
            load_into(model, OPT)
        assert_no_meta(model)
        return model(TOKENS).logits.detach()

    assert all(torch.equal(logits, wanted) for logits in on_ranks(3, work))


def test_a_model_with_a_head_loads_into_its_base(tmp_path):
    full = OPTForCausalLM.from_pretrained(OPT)
    torch.save(full.state_dict(), tmp_path / "full.pt")
    base = on_meta(OPT, AutoModel)
    load_into(base, tmp_path / "full.pt")
    assert_same(base.state_dict(), full.model.state_dict())


def test_a_tie_that_accelerate_broke_is_restored():
    with accelerate.init_empty_weights():
        model = OPTForCausalLM(AutoConfig.from_pretrained(OPT))
    load_into(model, OPT)
    assert model.lm_head.weight is model.model.decoder.embed_tokens.weight


def test_a_weight_that_is_stored_twice_is_tied_only_if_it_is_equal(tmp_path):
    state = {name: tensor.clone() for name, tensor in OPTForCausalLM.from_pretrained(OPT).state_dict().items()}
    for is_equal in (True, False):
        torch.save(state, tmp_path / "model.pt")
        with accelerate.init_empty_weights():
            model = OPTForCausalLM(AutoConfig.from_pretrained(OPT))
        load_into(model, tmp_path / "model.pt")
        assert (model.lm_head.weight is model.model.decoder.embed_tokens.weight) == is_equal
        assert_same(model.state_dict(), state)
        state["lm_head.weight"] += 1
    with pytest.raises(unshard.MismatchError, match="`lm_head.weight` are one tensor in the model"):
        load_into(on_meta(OPT), tmp_path / "model.pt")


def test_published_experts_fill_fused_weights_in_any_placement():
    source = source_of("pytorch/hf-mixtral")
    wanted = AutoModelForCausalLM.from_pretrained(source, dtype="auto").state_dict()

    def work(rank):
        for dim in (0, 1, 2):
            model = fully_shard(on_meta(source), shard_placement_fn=lambda p, dim=dim: Shard(dim * (p.ndim == 3)))
            load_into(model, source)
            assert_same(whole_state(model), wanted)

    on_ranks(2, work)
    model = on_meta(source)
    load_into(model, source)
    assert_same(model.state_dict(), wanted)


def test_a_peft_model_takes_its_adapter_and_its_base(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    trained = peft.get_peft_model(OPTForCausalLM.from_pretrained(OPT), config)
    trained.save_pretrained(tmp_path)
    model = peft.get_peft_model(OPTForCausalLM(AutoConfig.from_pretrained(OPT)), config)
    for source in (OPT, tmp_path):
        assert not load_into(model, source, strict=False).unexpected_keys
    assert_same(model.state_dict(), trained.state_dict())


def test_buffers_of_older_transformers_are_passed_over(tmp_path):
    state = expected(LLAMA) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(state, tmp_path / "model.pt")
    model = on_meta(source_of(LLAMA), dtype=torch.float32)
    load_into(model, tmp_path / "model.pt")
    assert_same(model.state_dict(), expected(LLAMA))


def test_other_meta_modules(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.out = nn.LSTM(3, 4), nn.utils.spectral_norm(nn.Linear(4, 2))
            self.out.register_buffer("shift", torch.empty(2), persistent=False)
            self.reset_parameters()

        def reset_parameters(self):
            self.out.shift.fill_(7)

        def forward(self, inputs):
            return self.out(self.lstm(inputs)[0]) + self.out.shift

    source, inputs = Model(), torch.randn(5, 3)
    torch.save(source.state_dict(), tmp_path / "model.pt")
    with torch.device("meta"):
        model = Model()
    load_into(model, tmp_path / "model.pt")
    assert torch.equal(model(inputs), source(inputs))


def test_loading_nothing_is_not_silent(saved):
    with pytest.warns(UserWarning, match="no weight was loaded"):
        load_into(nn.ParameterDict({"other": torch.ones(1)}), saved[0], strict=False)
    with pytest.raises(unshard.Error, match="ModuleDict"):
        load_into([nn.Linear(1, 1)], saved[0])


def test_rotary_frequencies_are_rebuilt():
    source = source_of("pytorch/hf-tied")
    model, random_state = on_meta(source), torch.get_rng_state()
    load_into(model, source)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_no_meta(model)
    assert torch.equal(model(TOKENS).logits, AutoModelForCausalLM.from_pretrained(source)(TOKENS).logits)


def test_a_buffer_that_cannot_be_rebuilt_is_named(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(2, dtype=torch.bool), persistent=False)
    with pytest.raises(unshard.MismatchError, match="`mask`"):
        load_into(model, tmp_path / "model.pt", strict=False)
    assert model.weight.is_meta


@pytest.mark.parametrize(
    ("layout", "world", "device"),
    [("plain", 1, "meta"), ("ddp", 2, "cpu"), ("fsdp", 3, "meta"), ("tp", 2, "meta"), ("fsdp+tp", 4, "cpu")],
)
def test_every_layout_goes_on_as_the_saved_run(saved, layout, world, device):
    path, state, groups, losses = saved

    def work(rank):
        model, optimizer = build(layout, seed=1, device=device)
        with no_collectives():
            load_into(model, path, optimizer)
        return whole_state(model, optimizer), settings(optimizer), train(model, optimizer, [2, 3])

    for found in on_ranks(world, work):
        assert_same(found[0], state)
        assert found[1:] == (groups, pytest.approx(losses, rel=1e-5))


def test_wrappers_do_not_count(saved):
    model, optimizer = build(seed=1)
    model.up = checkpoint_wrapper(model.up)
    load_into(torch.compile(model, backend="eager"), saved[0], optimizer)
    assert train(model, optimizer, [2, 3]) == saved[3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zero_state_goes_into_torch_s_adamw(dtype):
    model, groups = on_meta(source_of(LLAMA), dtype=dtype), about(LLAMA)["groups"]
    # In another order than DeepSpeed's, which must not matter.
    optimizer = torch.optim.AdamW([{"params": map(model.get_parameter, g["params"][::-1])} for g in groups[::-1]])
    assert load_into(model, source_of(LLAMA), optimizer).step == 3
    found, wanted = whole_state(model, optimizer), expected(LLAMA) | expected(LLAMA, "optimizer")
    assert_same({name: found[name] for name in wanted}, {name: tensor.to(dtype) for name, tensor in wanted.items()})
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.01, 0.0), (0.01, 0.1)]
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert {int(slots["step"]) for slots in optimizer.state.values()} == {4}


def test_fp32_parameters_get_the_masters_of_fp8_weights():
    case, model = "megatron/msamp-seed-rank0-dp1", nn.Module()
    for name, tensor in expected(case).items():
        *path, leaf = name.split(".")
        owner = functools.reduce(lambda module, part: module._modules.setdefault(part, nn.Module()), path, model)
        owner.register_buffer(leaf, torch.zeros_like(tensor))
    load_into(model, source_of(case))
    assert_same(model.state_dict(), expected(case))


def test_other_groups_get_the_state_and_the_settings_that_agree():
    model = on_meta(source_of(LLAMA), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    with pytest.warns(UserWarning, match="keeps its own `weight_decay`$"):
        load_into(model, source_of(LLAMA), optimizer)
    found, wanted = whole_state(model, optimizer), expected(LLAMA, "optimizer")
    assert_same({name: found[name] for name in wanted}, wanted)
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.01, 0.5)]


def test_a_mismatch_names_the_nearest_and_changes_nothing(saved):
    model, optimizer = build(seed=1)
    model.upper = model._modules.pop("up")
    before = whole_state(model)
    with pytest.raises(unshard.MismatchError, match=r"`upper.weight` \(nearest: `up.weight`\)"):
        load_into(model, saved[0])
    assert_same(whole_state(model), before)
    loaded = load_into(model, saved[0], strict=False)
    assert (loaded.missing_keys, loaded.unexpected_keys) == (["upper.weight", "upper.bias"], ["up.weight", "up.bias"])
    with pytest.raises(unshard.MismatchError, match=r"\(11, 8\), and the saved one \(11, 7\)"):
        load_into(build(width=8)[0], saved[0], strict=False)

    model, optimizer = build(seed=1)
    before = whole_state(model)
    one_group = torch.optim.AdamW(model.parameters())
    other_kind = torch.optim.SGD([{"params": group["params"]} for group in optimizer.param_groups])
    for wrong, message in [(one_group, "group"), (other_kind, "another kind")]:
        with pytest.raises(unshard.MismatchError, match=message):
            load_into(model, saved[0], wrong)
    assert_same(whole_state(model), before)


def test_numbered_state_is_bound_by_position(tmp_path):
    def make(*order):
        model = nn.ParameterDict({name: torch.randn(size) for name, size in zip("abcd", (3, 3, 3, 4))})
        return model, torch.optim.Adam([model[name] for name in order])

    model, optimizer = make("b", "d")
    (model["b"].square().sum() + model["d"].sum()).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    fresh, fresh_optimizer = make("b", "d")
    load_into(fresh, tmp_path / "run.pt", fresh_optimizer)
    assert_same(whole_state(fresh, fresh_optimizer), whole_state(model, optimizer))
    fresh, swapped = make("d", "b")
    with pytest.raises(unshard.MismatchError, match="has shape"):
        load_into(fresh, tmp_path / "run.pt", swapped)


def test_odd_targets(tmp_path):
    source = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))
    source(torch.randn(2, 3, 4, 4))
    torch.save(source.state_dict(), tmp_path / "model.pt")
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)).to(torch.float64, memory_format=torch.channels_last)
    model[1].num_batches_tracked = torch.zeros((), dtype=torch.int32)
    load_into(model, tmp_path / "model.pt")
    assert all(torch.equal(t, source.state_dict()[name].to(t.dtype)) for name, t in model.state_dict().items())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_damage_is_found(saved):
    flip_bit(saved[0], member_range(saved[0], "data/1")[3])
    with pytest.raises(unshard.Error, match="checksum"):
        load_into(build()[0], saved[0])


def test_each_rank_reads_its_own_part_of_any_placement(tmp_path):
    tensors = {"large": torch.randn(2048, 1024), "odd": torch.randn(9, 7), "even": torch.randn(16, 3)}
    torch.save(tensors, tmp_path / "model.pt")

    # torch 2.6 always scatters, and makes strided shards only of even sizes.
    is_old = torch.__version__ < "2.7"
    locally = {} if is_old else {"src_data_rank": None}

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        placements = [(Shard(0), Shard(0)), (Shard(1), Shard(0)), (Replicate(), Shard(1))]
        placements += [(_StridedShard(0, split_factor=2), other) for other in (Shard(0), Replicate())]
        for placement in placements:
            is_even = placement is placements[-1] or (placement is placements[-2] and is_old)
            names = ["even"] if is_even else ["odd", "even"]
            names += ["large"] * (placement is placements[0])
            wanted = {name: distribute_tensor(tensors[name], mesh, placement, **locally) for name in names}
            model = nn.ParameterDict({name: torch.zeros_like(tensor) for name, tensor in wanted.items()})
            before = bytes_read()
            load_into(model, tmp_path / "model.pt", strict=False)
            assert bytes_read() - before < tensors["large"].nbytes / 3
            assert all(torch.equal(model[name].to_local(), wanted[name].to_local()) for name in names), placement

    on_ranks(4, work)


def test_dcp_loads_zero_files_into_fsdp():
    def work(rank):
        model = fully_shard(LlamaForCausalLM(AutoConfig.from_pretrained(source_of(LLAMA))))
        groups = about(LLAMA)["groups"]
        optimizer = torch.optim.AdamW([{"params": map(model.get_parameter, group["params"])} for group in groups])
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, storage_reader=StorageReader(source_of(LLAMA)))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]
        return whole_state(model, optimizer)

    wanted = expected(LLAMA) | expected(LLAMA, "optimizer")
    for found in on_ranks(3, work):
        assert_same({name: found[name] for name in wanted}, wanted)
        assert found["lm_head.weight.step"] == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_gets_other_state_and_takes_other_planners(tmp_path):
    class Staging(dcp.DefaultLoadPlanner):
        scratch = torch.empty(3)

        def resolve_tensor(self, item):
            return self.scratch

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    weights = {"a.w": torch.randn(3), "b.w": torch.randn(3)}
    torch.save({"model": weights, "scheduler": {"epoch": 7, "rates": [0.1]}}, tmp_path / "run.pt")
    state = {name: torch.zeros(3) for name in weights} | {"scheduler": {"epoch": 0, "rates": []}}
    dcp.load(state, storage_reader=StorageReader(tmp_path / "run.pt", model_key=""), planner=Staging())
    assert state.pop("scheduler") == {"epoch": 7, "rates": [0.1]}
    assert_same(state, weights)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_also_finds_the_saved_keys_and_bare_names():
    case = "pytorch/dcp-stateful-app"
    weights, slots = expected(case), expected(case, "optimizer")
    model, bare, state = ({k: torch.zeros_like(t) for k, t in each.items()} for each in (weights, weights, slots))
    dcp.load({"app": {"model": model, "optim": {"state": state}}}, storage_reader=StorageReader(source_of(case)))
    dcp.load(bare, storage_reader=StorageReader(source_of(case)))
    for found, wanted in [(model, weights), (bare, weights), (state, slots)]:
        assert_same(found, wanted)
