"""Records, readers, generated scenes and caption rewriting. Nothing here knows a model."""
