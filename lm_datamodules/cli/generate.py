"""`generate`: sample text from a checkpoint of the GPT."""

import torch

from lm_datamodules.cli import COMMANDS
from lm_datamodules.cli.trained import checkpoint_parser, load_module, tokenizer_of
from lm_datamodules.errors import ConfigError, printable


def main(args: list[str]) -> None:
    parser = checkpoint_parser("generate", COMMANDS["generate"])
    parser.add_argument("--prompt", default="", help="The text to go on from. Empty, a new document starts.")
    parser.add_argument("--max_new_tokens", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token.")
    parser.add_argument("--top_k", type=int, help="Sample among only the likeliest so many tokens.")
    parser.add_argument("--seed", type=int, help="Makes the sample repeatable.")
    options = parser.parse_args(args)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = load_module(options.ckpt_path, device)
    if not hasattr(module, "gpt"):
        raise ConfigError("This is a transformers model. Run export-model, and sample with transformers.")
    tokenizer = tokenizer_of(module, options.tokenizer)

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
        context=module.trained_on.get("context"),
        eos_id=eos_id,
        id_limit=tokenizer.vocab_size,
        generator=generator,
    )[0, len(start) :].tolist()
    print(printable(tokenizer.decode(prompt + [id_ for id_ in sampled if id_ != eos_id])))
