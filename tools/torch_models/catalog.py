"""Small models of the kinds that people train, with random weights. Each comes with a function that makes a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tools.torch_models import op_cases

Inputs = dict[str, torch.Tensor]
Made = tuple[nn.Module, Callable[[int], Inputs]]
WORDS, LENGTH = 23, 6


def numbers(*shape: int) -> Callable[[int], Inputs]:
    return lambda rows: {"x": torch.randn(rows, *shape)}


def tokens(rows: int, padding: int = 0) -> Inputs:
    mask = (torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (rows, 1))).long()
    ids = torch.randint(3, WORDS, (rows, LENGTH))
    return {"input_ids": torch.where(mask == 1, ids, padding), "attention_mask": mask}


class Function(nn.Module):
    """A model whose forward is a function of its layers and its one input."""

    def __init__(self, function: Callable[..., Any], **layers: Any) -> None:
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(self, x)


def _hugging_face(kind: str, config: str, **settings: Any) -> nn.Module:
    import transformers

    return getattr(transformers, kind)(
        getattr(transformers, config)(initializer_range=0.2, **settings)
    ).eval()


_BERT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
_TEXT = {"vocab_size": WORDS, "max_position_embeddings": 16}


def distilbert() -> Made:
    sizes = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "num_labels": 3}
    return _hugging_face("DistilBertForSequenceClassification", "DistilBertConfig", **sizes, **_TEXT), tokens


def roberta() -> Made:
    model = _hugging_face("RobertaForSequenceClassification", "RobertaConfig", num_labels=3, **_BERT, **_TEXT)
    return model, lambda rows: tokens(rows, padding=1)


def bert_masked_words() -> Made:
    return _hugging_face(
        "BertForMaskedLM", "BertConfig", attn_implementation="eager", **_BERT, **_TEXT
    ), tokens


def gpt2() -> Made:
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
    return _hugging_face("GPT2LMHeadModel", "GPT2Config", vocab_size=WORDS, use_cache=False, **sizes), tokens


def gpt2_classifier() -> Made:
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
    settings = {"vocab_size": WORDS, "use_cache": False, "pad_token_id": 0, "num_labels": 3}
    return _hugging_face("GPT2ForSequenceClassification", "GPT2Config", **settings, **sizes), tokens


def llama() -> Made:
    return _hugging_face(
        "LlamaForCausalLM", "LlamaConfig", num_key_value_heads=1, use_cache=False, **_BERT, **_TEXT
    ), tokens


def vit() -> Made:
    model = _hugging_face(
        "ViTForImageClassification", "ViTConfig", image_size=8, patch_size=4, num_labels=3, **_BERT
    )
    return model, lambda rows: {"pixel_values": torch.randn(rows, 3, 8, 8)}


def bert_with_lora() -> Made:
    import peft

    base = _hugging_face("BertForSequenceClassification", "BertConfig", num_labels=3, **_BERT, **_TEXT)
    settings = peft.LoraConfig(
        task_type="SEQ_CLS", r=2, target_modules=["query", "value"], init_lora_weights=False
    )
    return peft.get_peft_model(base, settings).eval(), tokens


def mlp() -> Made:
    layers = [nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3)]
    return nn.Sequential(*layers), numbers(5)


def half_precision() -> Made:
    model, batch = mlp()
    model[0].requires_grad_(False)
    return model.to(torch.bfloat16), lambda rows: {"x": batch(rows)["x"].to(torch.bfloat16)}


def cnn() -> Made:
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    second = [nn.Conv2d(4, 4, 3, padding="same", groups=4), nn.SiLU(), nn.Conv2d(4, 6, 2, groups=2)]
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 3)), numbers(
        2, 8, 8
    )


def frozen_batch_norm() -> Made:
    norm = nn.BatchNorm1d(4)
    norm(torch.randn(9, 4, 5) * 2 + 1)
    layers = [
        nn.Conv1d(2, 4, 3, stride=2),
        norm,
        nn.Hardswish(),
        nn.AvgPool1d(2),
        nn.Flatten(),
        nn.Linear(8, 3),
    ]
    return nn.Sequential(*layers).eval(), numbers(2, 11)


def recurrent() -> Made:
    def run(own: Any, ids: torch.Tensor) -> torch.Tensor:
        steps, (last, _) = own.lstm(own.embedding(ids))
        return own.head(own.gru(steps.transpose(0, 1))[0][-1] + last[-1])

    lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
    layers = {
        "embedding": nn.Embedding(WORDS, 4, padding_idx=0),
        "lstm": lstm,
        "gru": nn.GRU(6, 3),
        "head": nn.Linear(3, 3),
    }
    return Function(run, **layers), lambda rows: {"x": tokens(rows)["input_ids"]}


def tied_transformer() -> Made:
    def run(own: Any, ids: torch.Tensor) -> torch.Tensor:
        later = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return own.head(own.layer(own.embedding(ids), src_mask=later, src_key_padding_mask=ids == 0))

    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
    model = Function(run, embedding=nn.Embedding(WORDS, 8), layer=layer, head=nn.Linear(8, WORDS, bias=False))
    model.head.weight = model.embedding.weight
    return model, lambda rows: {"x": tokens(rows)["input_ids"]}


def writes_in_place() -> Made:
    def run(own: Any, x: torch.Tensor) -> torch.Tensor:
        hidden = own.first(x)
        with torch.no_grad():
            scale = hidden.abs().mean(1, keepdim=True)
        hidden[:, 0] = 0
        hidden[:, 2:4] += x[:, :2]
        return own.last(hidden / scale + hidden.detach())

    return Function(run, first=nn.Linear(5, 6), last=nn.Linear(6, 3)), numbers(5)


def two_outputs() -> Made:
    def run(own: Any, x: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = functional.elu(own.body(x))
        return {"kind": own.kind(hidden), "colour": own.colour(hidden)}

    return Function(run, body=nn.Linear(5, 6), kind=nn.Linear(6, 3), colour=nn.Linear(6, 4)), numbers(5)


def dropout() -> Made:
    return nn.Sequential(nn.Linear(5, 64), nn.Dropout(0.25), nn.Linear(64, 3)), numbers(5)


def _packed(cases: list[op_cases.Case]) -> Made:
    """Each case has a parameter of its own, so that a wrong gradient names its case."""

    def run(own: Any, x: torch.Tensor) -> torch.Tensor:
        parts = [
            case(x + own.cases[number]).float().reshape(x.shape[0], -1) for number, case in enumerate(cases)
        ]
        found = torch.cat(parts, 1)
        return found @ ((torch.arange(found.shape[1] * 3).view(-1, 3) * 37 % 101 - 50) / 2000)

    model = Function(run, cases=nn.ParameterList(torch.zeros(4, 6) for _ in cases))
    return model, lambda rows: {"x": torch.randint(-6, 7, (rows, 4, 6)) / 2}


def ops_on_values() -> Made:
    return _packed(op_cases.VALUES)


def ops_on_whole_numbers() -> Made:
    return _packed(op_cases.WHOLE_NUMBERS)


def ops_that_reduce() -> Made:
    return _packed(op_cases.REDUCTIONS)


def ops_on_shapes() -> Made:
    return _packed(op_cases.SHAPES)


def ops_on_images() -> Made:
    return _packed(op_cases.IMAGES)


def sigmoid_then_squeeze() -> Made:
    return Function(lambda own, x: own.layer(x).sigmoid().squeeze(1), layer=nn.Linear(5, 1)), numbers(5)


def softmax_then_slice() -> Made:
    return Function(lambda own, x: own.layer(x).softmax(1)[:, 1:], layer=nn.Linear(5, 4)), numbers(5)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor) -> torch.Tensor:
        return -slopes[0]


def custom_backward() -> Made:
    return Function(lambda own, x: _Reversed.apply(own.layer(x)), layer=nn.Linear(5, 3)), numbers(5)


def reversal_that_returns_its_input() -> Made:
    class Reversed(_Reversed):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return x

    return Function(lambda own, x: Reversed.apply(own.layer(x)), layer=nn.Linear(5, 3)), numbers(5)


def training_batch_norm() -> Made:
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)), numbers(5)


def unknown_ops() -> Made:
    inner = Function(lambda own, x: torch.lgamma(x) + torch.sort(x).values)
    return nn.Sequential(nn.Linear(5, 3), inner), numbers(5)


def all_frozen() -> Made:
    return nn.Linear(5, 3).requires_grad_(False), numbers(5)


FROM_TRANSFORMERS = (
    distilbert,
    roberta,
    bert_masked_words,
    gpt2,
    gpt2_classifier,
    llama,
    vit,
    bert_with_lora,
)
PLAIN = (
    mlp,
    half_precision,
    cnn,
    frozen_batch_norm,
    recurrent,
    tied_transformer,
    writes_in_place,
    two_outputs,
    dropout,
    ops_on_values,
    ops_on_whole_numbers,
    ops_that_reduce,
    ops_on_shapes,
    ops_on_images,
)
REFUSED = (
    custom_backward,
    reversal_that_returns_its_input,
    training_batch_norm,
    unknown_ops,
    all_frozen,
    softmax_then_slice,
)
# For another loss than the one that torch_side.py steps with.
WITHOUT_FIGURES = (*REFUSED, sigmoid_then_squeeze)
