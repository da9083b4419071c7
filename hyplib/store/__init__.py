"""Which models and scores a run folder holds. Start with `models.py`."""
