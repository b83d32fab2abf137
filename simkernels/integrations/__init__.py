"""Adapters for other libraries' trainers."""

from simkernels.integrations.sentence_transformers import SentenceTransformerLoss

__all__ = ["SentenceTransformerLoss"]
