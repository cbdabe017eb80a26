"""`generate`: sample text from a checkpoint of the GPT."""

import argparse
import pickle
from importlib import import_module
from pathlib import Path

import torch

from lm_datamodules.cli import COMMANDS
from lm_datamodules.errors import ConfigError, did_you_mean, printable
from lm_datamodules.files.names import nearest_file
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.trainer.checkpoints import checkpoints_in, furthest

_MODEL_PACKAGE = "lm_models"


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lightning generate", description=COMMANDS["generate"])
    parser.add_argument("--ckpt_path", required=True, help="A .ckpt file, or a run's folder for its last.")
    parser.add_argument("--prompt", default="", help="The text to go on from. Empty, a new document starts.")
    parser.add_argument("--max_new_tokens", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token.")
    parser.add_argument("--top_k", type=int, help="Sample among only the likeliest so many tokens.")
    parser.add_argument("--seed", type=int, help="Makes the sample repeatable.")
    parser.add_argument("--tokenizer", help="Needed only if it was a loaded object, or has moved.")
    options = parser.parse_args(args)

    path = _find_checkpoint(Path(options.ckpt_path))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        module = import_module(_MODEL_PACKAGE).GPTModule.load_from_checkpoint(
            path, map_location=device, weights_only=True, compile=False
        )
        trained = module.trained_on
        name = options.tokenizer or trained["tokenizer"]
    except (
        RuntimeError,
        KeyError,
        EOFError,
        OSError,
        TypeError,
        ConfigError,
        pickle.UnpicklingError,
    ) as error:
        raise ConfigError(
            f"{path} isn't a whole checkpoint of {_MODEL_PACKAGE}.GPTModule. Give one that is."
        ) from error
    if name is None:
        raise ConfigError(
            "This model's tokenizer was a loaded object. Save it, and name it with --tokenizer."
        )
    tokenizer = load_tokenizer(name, trained["bos_token"], trained["eos_token"])
    if tokenizer.fingerprint != trained["fingerprint"] and options.tokenizer is None:
        raise ConfigError(f"{name} has changed since training. Name the right one with --tokenizer.")

    tokenizer.check(options.prompt)
    prompt = tokenizer.encode_batch([options.prompt])[0].tolist()
    eos_id = tokenizer.eos_id if tokenizer.eos_token else None
    start = prompt or [tokenizer.eos_id]
    generator = torch.Generator(device)
    generator.seed() if options.seed is None else generator.manual_seed(options.seed)
    sampled = module.gpt.generate(
        torch.tensor([start], device=device),
        options.max_new_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        context=trained.get("context"),
        eos_id=eos_id,
        id_limit=tokenizer.vocab_size,
        generator=generator,
    )[0, len(start) :].tolist()
    print(printable(tokenizer.decode(prompt + [id_ for id_ in sampled if id_ != eos_id])))


def _find_checkpoint(path: Path) -> str:
    found = str(path) if path.is_file() else furthest(checkpoints_in(str(path)), "weights", shards=False)
    if found is None:
        remedy = did_you_mean(nearest_file(str(path))) or " Give a .ckpt file, or a run's folder."
        raise ConfigError(f"There is no checkpoint at {path}.{remedy}")
    return found
