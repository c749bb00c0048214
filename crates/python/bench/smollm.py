"""Capture the attention inputs and outputs of every layer of SmolLM2-135M-Instruct, and save them.

The saved file lets the tests (`--layers=FILE`) run on a GPU host that has no network.
"""

import argparse
import importlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = """\
Our inference server keeps the keys and values of past tokens in pages of sixteen, and it ran out of memory \
on Tuesday at 14:05, when 212 long conversations were open at once. We could buy a second GPU for about \
$30,000, store the cache in eight bits, or drop the oldest turns of each conversation.

def cache_bytes(tokens, layers=32, heads=8, dim=128):
    return 2 * 2 * tokens * layers * heads * dim

Which would you try first, and how would we find out whether the answers got worse?"""


class Layer(NamedTuple):
    """Each is [tokens, heads, dim], after RoPE. `q` and `out` may have only the last tokens."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor


def capture(dtype: torch.dtype, prompt: str = PROMPT) -> list[Layer]:
    """Runs the model on the CPU, in `dtype`, with its default attention."""
    transformers: Any = importlib.import_module("transformers")  # Loading a saved file does not need it.

    layers = []

    def record(module: Any, *arguments: torch.Tensor, **options: Any) -> Any:
        result = transformers.AttentionInterface()["sdpa"](module, *arguments, **options)
        q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in arguments[:3])
        layers.append(Layer(q, k, v, result[0][0]))
        return result

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=dtype, attn_implementation="record")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    with torch.no_grad():
        model(torch.tensor([tokens]))
    return layers


def load(path: str) -> list[Layer]:
    return [Layer(*tensors) for tensors in torch.load(path, weights_only=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--queries", type=int, default=8, help="how many of the last tokens' queries to keep")
    args = parser.parse_args()
    last = slice(-args.queries, None)
    layers = capture(getattr(torch, args.dtype))
    torch.save([(q[last].clone(), k, v, out[last].clone()) for q, k, v, out in layers], args.file)


if __name__ == "__main__":
    main()
