"""Saves a small tokenizer of each family, and prints what AutoTokenizer makes of some texts.

Usage: tokenizer_peer.py FOLDER TEXTS.json. The first text is also what the tokenizers learn from.
"""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from transformers import AutoConfig, AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]


def learn(tokenizer: Tokenizer, text: str, **options: object) -> Tokenizer:
    trainer = trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def byte_level(text: str, splitter: pre.PreTokenizer) -> Tokenizer:
    # It learns with no splitting, so that a wrong pattern or cut shows in the ids.
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    learn(tokenizer, text, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=6)
    tokenizer.pre_tokenizer = splitter
    return tokenizer


def sentencepiece(text: str) -> Tokenizer:
    """A tokenizer in the form of Llama 2's, whose normalizer marks the spaces."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre.Metaspace()
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    learn(tokenizer, text.replace("\n", " "), special_tokens=SPECIAL + fallback)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = file["added_tokens"][: len(SPECIAL)]
    file["pre_tokenizer"] = None
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def cases(text: str) -> list[tuple[str, Tokenizer, dict[str, Any]]]:
    """Each case is a model type, a tokenizer.json, and keys for tokenizer_config.json."""
    words = pre.Split(Regex(TikTokenConverter().pattern), "isolated")
    llama3 = byte_level(text, pre.Sequence([words, pre.ByteLevel(False, use_regex=False)]))
    smollm = byte_level(text, pre.Sequence([pre.Digits(True), pre.ByteLevel(False)]))
    llama2 = sentencepiece(text)
    bare = Tokenizer.from_str(json.dumps(json.loads(llama2.to_str()) | {"post_processor": None}))
    llama = {"tokenizer_class": "LlamaTokenizer"}
    found: list[tuple[str, Tokenizer, dict[str, Any]]] = [
        ("llama", llama2, llama | {"legacy": True}),
        ("llama", llama2, llama | {"legacy": False, "add_bos_token": False}),
        ("llama", llama2, llama | {"add_prefix_space": False}),
        ("llama", bare, llama | {"add_bos_token": True, "add_eos_token": True}),
        ("qwen3", llama3, {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}),
    ]
    for model in ["gpt2", "llama", "mistral", "qwen2", "qwen3"]:
        for name in [None, "PreTrainedTokenizerFast", "LlamaTokenizerFast"]:
            found.append((model, llama3, {"tokenizer_class": name}))
        found.append((model, smollm, {"tokenizer_class": "GPT2Tokenizer"}))
        found.append((model, smollm, {"tokenizer_class": "Qwen2Tokenizer"}))
    for model in ["llama", "mistral"]:
        found += [(model, llama2, llama), (model, llama2, {"tokenizer_class": None})]
    return found


def main() -> None:
    texts = json.loads(Path(sys.argv[2]).read_text())
    answers = []
    for index, (model, file, keys) in enumerate(cases(texts[0])):
        folder = Path(sys.argv[1]) / f"{index}-{model}"
        AutoConfig.for_model(model, vocab_size=800).save_pretrained(folder)
        TokenizersBackend(tokenizer_object=file, eos_token="</s>").save_pretrained(folder)
        file.save(str(folder / "tokenizer.json"))
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompts = [tokenizer.encode(text) for text in texts]
        answers.append(
            {
                "folder": str(folder),
                "prompts": prompts,
                "decoded": [tokenizer.decode(ids) for ids in prompts],
                "named": tokenizer.special_tokens_map,
                "end": tokenizer.eos_token_id,
            }
        )
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
