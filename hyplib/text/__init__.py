"""Strings in, strings out: sentences, perturbations, templates, and reading a negation."""
