"""The small models that probes build. Reproducers are written from this too, so it needs no torch."""

from __future__ import annotations

from typing import Any, NamedTuple

from .probe_spec import Case

HEAD_SIZE = 64
VOCABULARY = 512
PAD_TOKEN = 0
MASK_TOKEN = 1
# Ids below this one are special.
FIRST_WORD = 4
_LABELS = 8
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD_TOKEN, "bos_token_id": 2, "eos_token_id": 3}


class ModelRecipe(NamedTuple):
    """A model to build: the names of its classes in transformers, and its configuration's arguments."""

    config_class: str
    model_class: str
    arguments: dict[str, Any]


def decoder_recipe(case: Case) -> ModelRecipe:
    """GPT-2 or Llama, as the case's variant says."""
    heads = case.shape["heads"]
    if case.variant == "gpt2":
        sizes = {"n_embd": heads * HEAD_SIZE, "n_head": heads, "n_layer": 2, "n_positions": _positions(case)}
        return ModelRecipe("GPT2Config", "GPT2LMHeadModel", {**_TOKENS, **sizes})
    groups = 2 if heads % 2 == 0 else 1
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": groups, "intermediate_size": heads * 128}
    return ModelRecipe("LlamaConfig", "LlamaForCausalLM", {**_common_arguments(case), **sizes})


def encoder_recipe(case: Case, task: str, *, modern: bool, dropout: float = 0.0) -> ModelRecipe:
    """ModernBERT, which transformers has from 4.48 on, or else BERT. `task` ends the model class's name."""
    arguments = _common_arguments(case)
    # Three layers are one period of ModernBERT's pattern: a global one, then two with a sliding window.
    arguments.update(num_hidden_layers=3, intermediate_size=case.shape["heads"] * 96, num_labels=_LABELS)
    if not modern:
        arguments.update(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
        return ModelRecipe("BertConfig", f"Bert{task}", arguments)
    arguments.update(cls_token_id=2, sep_token_id=3, mlp_dropout=dropout, attention_dropout=dropout)
    arguments.update(local_attention=2 * case.shape.get("window", 64), global_attn_every_n_layers=3)
    if "compile" in case.options:
        arguments["reference_compile"] = case.options["compile"]
    return ModelRecipe("ModernBertConfig", f"ModernBert{task}", arguments)


def _common_arguments(case: Case) -> dict[str, Any]:
    heads = case.shape["heads"]
    return {
        **_TOKENS,
        "hidden_size": heads * HEAD_SIZE,
        "num_attention_heads": heads,
        "max_position_embeddings": _positions(case),
    }


def _positions(case: Case) -> int:
    return max(case.shape["tokens"], 1024)
