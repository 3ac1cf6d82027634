"""A tiny Qwen2 with a tokenizer of bytes, and conversations of many lengths, for ms-swift."""

import json
import random
import sys
from pathlib import Path

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def write_conversations(path):
    draw = random.Random(0)
    rows = []
    for _ in range(121):
        question = "".join(draw.choices("abcdef", k=draw.randint(2, 12)))
        answer = question[::-1]
        rows.append(
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        )
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_model(folder):
    import tokenizers
    import torch
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate(alphabet + SPECIAL)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=[], eos_token="<|im_end|>")
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL[1:]})
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 264}
    config = transformers.Qwen2Config(
        num_attention_heads=4, num_key_value_heads=2, attention_dropout=0.1, **sizes
    )
    torch.manual_seed(0)
    transformers.Qwen2ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    write_model(sys.argv[1])
