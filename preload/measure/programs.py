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


def conjugate_gradients() -> Turn:
    """CuPy's solver on a sparse system: very many short waits."""
    import cupy
    import cupyx.scipy.sparse
    import cupyx.scipy.sparse.linalg

    size = 1 << 20
    bands = [cupy.full(size - abs(k), 2.001 if k == 0 else -1.0) for k in (-1, 0, 1)]
    matrix, right = cupyx.scipy.sparse.diags(bands, [-1, 0, 1], format="csr"), cupy.ones(size)

    def turn() -> int:
        return int(cupyx.scipy.sparse.linalg.cg(matrix, right, maxiter=60)[1])

    return turn


def uploads() -> Turn:
    """Batches come from pageable memory, each behind the work on the one before."""
    import torch

    torch.manual_seed(1)
    weights = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) / 90
    batch = torch.randn(1024, 8192).bfloat16()

    def turn() -> float:
        for _ in range(10):
            x = batch.to("cuda", non_blocking=True)
            for _ in range(20):
                x = x @ weights
        return float(x[0, 0].item())

    return turn


def shared_stream() -> Turn:
    """Four threads share the default stream, and each reads its results with .cpu()."""
    from concurrent.futures import ThreadPoolExecutor

    import torch

    torch.manual_seed(1)
    weights, pool = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) / 64, ThreadPoolExecutor(4)

    def work(_: int) -> float:
        torch.cuda.set_device(0)
        for _ in range(10):
            x = weights
            for _ in range(8):
                x = x @ weights
            row = x[0].cpu()
        return float(row[0])

    return lambda: list(pool.map(work, range(4)))


def decode() -> Turn:
    """A compiled step of about 0.7 ms, whose token is read back."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers would still be starting during the turns
    import torch

    torch.manual_seed(1)
    with torch.device("cuda"):
        layers = [torch.randn(12288, 12288, dtype=torch.bfloat16) / 110 for _ in range(8)]
        table, token = torch.randn(12288, 12288, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.long)
    for tensor in (*layers, table, token):
        torch._dynamo.mark_static_address(tensor)

    def step() -> torch.Tensor:
        x = table[token]
        for weights in layers:
            x = torch.tanh(torch.nn.functional.linear(x, weights))
        return x.argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead")

    def turn() -> int:
        token.zero_()
        with torch.inference_mode():
            for _ in range(50):
                last = int(token.copy_(compiled()).item())
        return last

    return turn


def polling() -> Turn:
    """The program's own loop of queries, on steps of about 2 ms."""
    import torch

    event = torch.cuda.Event()

    def turn() -> None:
        for _ in range(25):
            torch.cuda._sleep(3_900_000)
            event.record()
            while not event.query():
                pass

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
    "gradients": conjugate_gradients,
    "uploads": uploads,
    "shared-stream": shared_stream,
    "decode": decode,
    "polling": polling,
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
