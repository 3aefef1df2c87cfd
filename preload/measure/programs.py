"""The Python programs that measure.py times. They know nothing of gpuring.

    programs.py NAME...

loads each and prints "ready". Then, for each line "NAME" on standard input, it does one turn of
that program's work and prints a digest of the results. Models have random weights.
"""

import os
import sys
from collections.abc import Callable

Turn = Callable[[], object]


def cupy_loop() -> Turn:
    """A power iteration that reads one number back at each step."""
    import cupy

    matrix = cupy.random.default_rng(1).random((24000, 24000), dtype=cupy.float32)

    def turn() -> float:
        vector = cupy.ones(len(matrix), dtype=cupy.float32)
        for _ in range(100):
            product = matrix @ vector
            norm = cupy.linalg.norm(product)
            vector = product / norm
            last = float(norm)
        return last

    return turn


def training() -> Turn:
    """ResNet-50, with loss.item() at each step."""
    import torch
    import torchvision

    torch.manual_seed(1)
    with torch.device("cuda"):
        model = torchvision.models.resnet50()
        images, labels = torch.randn(96, 3, 224, 224), torch.randint(1000, (96,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def turn() -> None:  # cuDNN's gradients differ from run to run, so there is no digest
        for _ in range(3):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            loss.item()

    return turn


def encoder() -> Turn:
    """BERT-large on batches of four lengths in no order, each ending in .cpu()."""
    import random

    import torch
    import transformers

    torch.manual_seed(1)
    with torch.device("cuda"):
        config = transformers.BertConfig(
            hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
        )
        model = transformers.BertModel(config).half().eval()
    batches = [torch.randint(30000, (64, length)) for length in (128, 256, 384, 512)] * 2
    order = random.Random(1)

    def turn() -> list[float]:
        order.shuffle(batches)
        with torch.inference_mode():
            return sorted(float(model(batch.cuda()).pooler_output.cpu()[0, 0]) for batch in batches)

    return turn


def far_ahead() -> Turn:
    """Queues thousands of kernels before it reads a result."""
    import torch

    torch.manual_seed(1)
    weights = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) / 64
    start = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

    def turn() -> float:
        x = start
        for _ in range(2000):
            x = torch.tanh(x @ weights)
        return float(x.float().sum().item())

    return turn


def generate() -> Turn:
    """Eager transformers.generate, in which the host is the slower side."""
    import torch
    import transformers

    torch.manual_seed(1)
    config = transformers.LlamaConfig(
        hidden_size=1024, num_hidden_layers=16, num_attention_heads=16, intermediate_size=4096
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).half().eval()
        prompt = torch.randint(3, 30000, (1, 32))

    def turn() -> object:
        return model.generate(prompt, min_new_tokens=2, max_new_tokens=2, do_sample=False, pad_token_id=0).tolist()

    return turn


def jax_loop() -> Turn:
    """A jitted step whose result is read each time. JAX sleeps by itself."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    weights = jax.random.normal(jax.random.key(1), (4096, 4096)) / 64

    def step(x: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        for _ in range(4):
            x = jax.numpy.tanh(x @ w)
        return x, x[0, 0]

    jitted = jax.jit(step)

    def turn() -> None:  # each copy tunes its own kernels, so there is no digest
        x = weights
        for _ in range(20):
            x, corner = jitted(x, weights)
            float(corner)

    return turn


PROGRAMS = {
    "cupy": cupy_loop,
    "training": training,
    "encoder": encoder,
    "ahead": far_ahead,
    "generate": generate,
    "jax": jax_loop,
}


def main() -> None:
    turns = {name: PROGRAMS[name]() for name in sys.argv[1:]}
    for turn in turns.values():
        turn()
    print("ready", flush=True)
    for line in sys.stdin:
        print(repr(turns[line.strip()]()), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
