"""Text processing without a model: sentences, perturbations, caption templates, and parsing negation in queries."""
