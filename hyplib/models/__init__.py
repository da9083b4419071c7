"""Backbones, long context, adapters, the lift, the feature cache and checkpoints."""
