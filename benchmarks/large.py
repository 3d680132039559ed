"""Pythia-160M quantized, and sharded over two processes, beside the same model held whole.

Under torchrun, this file times the sharded model.
"""

import json
import os
import subprocess
import sys

import torch
from common import HEADS, LD, STR, header, ioi, race, row, sweep
from torchao.quantization import Int8WeightOnlyConfig
from transformers import BitsAndBytesConfig, TorchAoConfig

import patchkit as pk

MODEL = "EleutherAI/pythia-160m"
CALLS = {
    "MLPs, 1 prompt": lambda model: sweep(model, ioi(1), STR, LD),
    "heads of one layer, 8 prompts": lambda model: sweep(
        model, ioi(8), STR, LD, pk.SingleLayer("head", "all", layers=[8])
    ),
    "attribution of heads, 8 prompts": lambda model: sweep(model, ioi(8), STR, LD, HEADS, method="attribution"),
}
QUANTIZED = {
    "4-bit": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "8-bit": BitsAndBytesConfig(load_in_8bit=True),
    "torchao weights": TorchAoConfig(Int8WeightOnlyConfig()),
}


def seconds(model, runs=3):
    sweep(model, ioi(1), STR, LD, pk.SingleLayer(layers=[11]))
    return race({name: lambda call=call: call(model) for name, call in CALLS.items()}, runs)[0]


def on_two_ranks():
    """They share the cores that the whole model had."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    own = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // 2, 1))}
    own["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    printed = subprocess.check_output([*command, "--nproc-per-node=2", __file__], env=os.environ | own, text=True)
    return json.loads(printed.splitlines()[-1])


def held():
    whole = seconds(pk.load(MODEL))

    def show(name, found):
        row(name, *(f"{found[call]:.3g} ({found[call] / whole[call]:.1f}×)" for call in CALLS))

    header("Pythia-160M, s", *CALLS)
    show("whole", whole)
    for name, config in QUANTIZED.items():
        show(name, seconds(pk.load(MODEL, quantization_config=config), runs=1 if name == "8-bit" else 3))
    show("two ranks", on_two_ranks())


if __name__ == "__main__" and "RANK" not in os.environ:
    held()
elif __name__ == "__main__":
    found = seconds(pk.load(MODEL, tp_plan="auto"))
    if os.environ["RANK"] == "0":
        print(json.dumps(found))
