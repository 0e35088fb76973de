"""Give vLLM a tuned file for a shape that it has none for, starting from the files that it ships.

The first step needs no GPU: it learns from the shipped winners, and writes predictions. With
--time, the second step times the likeliest settings on this GPU, and writes the measured winners.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlp_select as ms

TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("configs", help="a folder of tuned files, such as vLLM's fused_moe/configs")
parser.add_argument("-o", "--output", required=True, help="the folder to write")
parser.add_argument("--gpu", help="whose files to learn from, such as MI300X")
parser.add_argument("--device-name", help="this GPU's name, if it is another one")
parser.add_argument("--experts", type=int, required=True)
parser.add_argument("--intermediate", type=int, required=True, help="of one expert, on one rank")
parser.add_argument("--hidden", type=int, default=4096, help="the model's hidden size")
parser.add_argument("--top-k", type=int, default=2, help="the experts that each token goes to")
parser.add_argument("--time", type=int, default=0, metavar="N", help="take up to N timings")
parser.add_argument("--config", default="default", help="a preset or a YAML file")
args = parser.parse_args()


def timer(settings_of: Mapping[str, Mapping[str, Any]]) -> Callable[[Any, str], float | None]:
    """Return a function that times vLLM's kernel in bf16, on random weights and routing."""
    import torch
    import triton
    from vllm.model_executor.layers import fused_moe  # type: ignore[import-not-found]

    def random(*shape: int) -> Any:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    up = random(args.experts, 2 * args.intermediate, args.hidden)
    down = random(args.experts, args.hidden, args.intermediate)

    def measure(problem: Sequence[int], kernel: str) -> float | None:
        tokens = problem[2]
        torch.manual_seed(tokens)  # Every kernel gets the same routing.
        x = random(tokens, args.hidden)
        weights, chosen = random(tokens, args.experts).float().softmax(-1).topk(args.top_k)
        operands = (x, up, down, weights, chosen.int())
        try:
            with fused_moe.override_config(dict(settings_of[kernel])):
                milliseconds = triton.testing.do_bench_cudagraph(
                    lambda: fused_moe.fused_experts(*operands)
                )
        except triton.OutOfResources:
            return None
        return float(milliseconds) / 1000

    return measure


config = ms.load_config(args.config)
device_names = [args.device_name] if args.device_name else None
known = ms.read_benchmarks(args.configs, gpu=args.gpu, problem_type="unquantized fused_moe")
shape = (args.experts, args.intermediate)

selector = ms.fit(known, config)
written = ms.export(selector, args.output, to="vllm", shapes=[shape], device_names=device_names)
print(f"predicted: {', '.join(written.predicted or ['nothing'])}")

if args.time:
    tuned = ms.tune(
        timer({kernel.name: kernel.settings for kernel in known.solutions}),
        [(*shape, tokens) for tokens in TOKEN_COUNTS],
        known.solutions,
        dims=known.space.names,
        prior=known,
        max_timings=args.time,
        config=config,
        device=ms.Device(args.device_name) if args.device_name else known.device,
    )
    written = ms.export(tuned.selector, args.output, to="vllm", shapes=[shape])
    print(f"measured: {', '.join(written.files or ())}")
print(f"export VLLM_TUNED_CONFIG_FOLDER={written.file.absolute()}")
