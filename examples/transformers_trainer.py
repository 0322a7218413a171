"""The transformers Trainer with asynchronous saves, then its newest save as a model folder and in a meta model.

python examples/transformers_trainer.py RUN_DIR 20
"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import unshard
from unshard.torch import load_into
from unshard.transformers import Trainer

run_dir, steps = sys.argv[1], int(sys.argv[2])
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(0, 64, (64, 8))]
if os.path.isdir(run_dir) and (newest := unshard.latest(run_dir)):
    print(f"resumed from step {unshard.open(newest).step}")

args = TrainingArguments(run_dir, max_steps=steps, save_steps=10, save_total_limit=3, report_to=[])
Trainer(LlamaForCausalLM(config), args, train_dataset=data).train(resume_from_checkpoint="auto")

unshard.convert(run_dir, f"{run_dir}/model", to="hf", dtype="bf16", force=True, quiet=True)
print("first row of the head:", unshard.open(run_dir).weights["lm_head.weight"][0, :4].numpy())
with torch.device("meta"):
    model = LlamaForCausalLM(config)
load_into(model, run_dir)
print("generated:", model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4).tolist())
