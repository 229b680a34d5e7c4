"""Generates text in steps of fixed shapes, plainly and with lookahead, and checks the tokens."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from attnkit.static import Manager, NgramPool, Step, export, modules, runners

PROMPT = "Explain in a few sentences why the sky is blue."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("prompts", nargs="*", default=[PROMPT], help="each starts afresh")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    runtimes = ("native", "torch", "onnx", "executorch")
    add("--runtime", choices=runtimes, default="native", help="what runs the attention layers")
    forms = ("split", "multi_head", "decomposed")
    add("--form", choices=forms, default="decomposed", help="the operators of an exported layer")
    add("--keep", type=Path, help="a folder that keeps the export for runs with the same settings")
    add("--tokens", type=int, default=64, help="the most to generate")
    add("--cache", type=int, default=256, help="slots in each layer's cache")
    add("--ngram", type=int, default=4, help="lookahead's n-gram size")
    add("--window", type=int, default=1, help="its columns of guesses")
    add("--branches", type=int, default=2, help="the continuations that it checks")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    return args


def make_runner(
    model: Any, manager: Manager, args: argparse.Namespace, folder: Path
) -> Callable[[Step], None]:
    if args.runtime == "native":
        return runners.NativeRunner(model)
    if args.runtime == "torch":
        return runners.TorchRunner(modules.transform(model, args.form))
    is_onnx = args.runtime == "onnx"
    path = folder / ("onnx" if is_onnx else "model.pte")
    if not (path / "step_1.onnx" if is_onnx else path).exists():
        print("Exporting, which takes minutes ...", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        write = export.to_onnx if is_onnx else export.to_executorch
        write(modules.transform(model, args.form), manager, path)
    return runners.OnnxRunner(path) if is_onnx else runners.ExecuTorchRunner(path)


def encode(tokenizer: Any, text: str) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer(text)["input_ids"])
    messages = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def run_prompt(
    model: Any,
    tokenizer: Any,
    manager: Manager,
    runner: Callable[[Step], None],
    text: str,
    args: argparse.Namespace,
) -> bool:
    """Returns whether both ways gave the tokens of transformers."""
    prompt = encode(tokenizer, text)
    if not prompt:
        raise ValueError("the prompt is empty")
    stop_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    results = []
    print(f"\n> {text}")
    for way in ("plain", "lookahead"):
        streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
        options: dict[str, Any] = {
            "stop_tokens": stop_tokens,
            "on_token": lambda token, to=streamer: to.put(torch.tensor([token])),
        }
        decode: Any = manager.decode
        if way == "lookahead":
            pool = NgramPool(model.config.vocab_size, ngram=args.ngram, branches=args.branches)
            pool.add(prompt)
            decode, options = (
                manager.decode_lookahead,
                options | {"pool": pool, "window": args.window},
            )
        manager.reset()
        if len(prompt) > 1:
            manager.prefill(runner, prompt[:-1])
        print()
        start = time.perf_counter()
        result = decode(runner, prompt[-1], args.tokens, **options)
        seconds = time.perf_counter() - start
        streamer.end()
        count = len(result.tokens)
        print(
            f"[{way}: {count} tokens in {result.steps} steps and {seconds:.2f} s, "
            f"{count / seconds:.1f} tokens/s; ended by {result.reason}]"
        )
        results.append(result.tokens)
    # One pass over the whole text gives the greedy choice after each of its tokens.
    with torch.no_grad():
        logits = model(torch.tensor([prompt + results[0][:-1]])).logits[0, len(prompt) - 1 :]
    same = bool(results[0] == results[1] == logits.argmax(-1).tolist())
    print(f"\nThe tokens {'equal' if same else 'DIFFER FROM'} the greedy tokens of transformers.")
    return same


def main() -> int:
    args = parse_arguments()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        # The step that lookahead needs serves the prompt too.
        size = args.ngram - 1
        rows = max(args.window * size, 1) + args.branches * size
        manager = Manager(
            model.config,
            step_lengths=[1, rows],
            cache_lengths=args.cache,
            form=args.form,
            style="smart_mask",
        )
        with tempfile.TemporaryDirectory() as folder:
            runner = make_runner(model, manager, args, args.keep or Path(folder))
            same = [run_prompt(model, tokenizer, manager, runner, it, args) for it in args.prompts]
    except (ImportError, OSError, ValueError) as error:
        print(f"generate: {error}", file=sys.stderr)
        return 1
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main())
