"""Writes two models, tokenizer.json and data/ beside the spec: python make_inputs.py NEGATIVE.txt POSITIVE.txt

Each file has a sentence on each line. Run it where torch, transformers and peft are installed.
model.pt2 trains LoRA adapters and a head, and frozen.pt2 trains the head alone.
"""

import argparse
import pathlib
from typing import Any

import numpy as np
import peft
import torch
import transformers

TOKENS, SENTENCES_ON_A_PHONE, HELD_OUT = 32, 8, 1000


class Classifier(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, torch.nn.Linear(encoder.config.hidden_size, 2)
        for weight in self.head.parameters():
            torch.nn.init.zeros_(weight)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        real = attention_mask.unsqueeze(-1)
        return self.head((states * real).sum(1) / real.sum(1))


def write_model(path: pathlib.Path, encoder: Any) -> None:
    made_up = tuple(torch.ones(2, TOKENS, dtype=torch.int32) for _ in range(2))
    shapes = [{0: torch.export.Dim("batch")}] * 2
    torch.export.save(torch.export.export(Classifier(encoder).eval(), made_up, dynamic_shapes=shapes), path)


def write_data(folder: pathlib.Path, tokenizer: Any, files: list[pathlib.Path]) -> None:
    labelled = [
        (line, label)
        for label, file in enumerate(files)
        for line in file.read_text(encoding="utf-8", errors="replace").split("\n")
        if line.strip()
    ]
    sentences, labels = zip(
        *(labelled[i] for i in np.random.default_rng(0).permutation(len(labelled))), strict=True
    )
    encoded = tokenizer.encode_batch(sentences)
    columns = {
        "input_ids": np.array([each.ids for each in encoded], np.int32),
        "attention_mask": np.array([each.attention_mask for each in encoded], np.int32),
        "label": np.array(labels),
        "client": np.arange(len(labels)) // SENTENCES_ON_A_PHONE,
    }
    folder.mkdir(exist_ok=True)
    for name, rows in (("held_out", slice(HELD_OUT)), ("phones", slice(HELD_OUT, None))):
        np.savez(folder / f"{name}.npz", **{key: values[rows] for key, values in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=pathlib.Path)
    parser.add_argument(
        "--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="on the hub, or a folder"
    )
    arguments, folder = parser.parse_args(), pathlib.Path(__file__).parent

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.encoder).backend_tokenizer
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_data(folder / "data", tokenizer, arguments.files)

    torch.manual_seed(0)
    encoder = transformers.AutoModel.from_pretrained(arguments.encoder, add_pooling_layer=False)
    write_model(folder / "frozen.pt2", encoder.requires_grad_(False))
    adapters = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["query", "value"])
    write_model(folder / "model.pt2", peft.get_peft_model(encoder, adapters))


if __name__ == "__main__":
    main()
