"""Data sets: records, file readers, image decoding, splits and generated scenes. Nothing here imports a model."""
