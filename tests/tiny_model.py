"""A sentence-transformers model that is built on the spot, with no download."""

import string
from pathlib import Path

import torch


def save_tiny_model(folder: Path, dropout: float = 0.0) -> str:
    """Saves a one-layer BERT that reads letters, and returns the name to load it by."""
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return str(folder)
