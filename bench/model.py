"""The benchmark model: a Llama of 0.37 B parameters (147 tensors, 1.46 GB as fp32), with random weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 32001


def build(dtype: torch.dtype = torch.float32) -> LlamaForCausalLM:
    config = LlamaConfig(
        hidden_size=1280,
        intermediate_size=3584,
        num_hidden_layers=16,
        num_attention_heads=20,
        num_key_value_heads=4,
        vocab_size=VOCABULARY,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    model = LlamaForCausalLM(config)
    torch.set_default_dtype(torch.float32)
    return model


def batch(rank: int) -> torch.Tensor:
    return torch.randint(0, VOCABULARY, (1, 8), generator=torch.Generator().manual_seed(rank))
