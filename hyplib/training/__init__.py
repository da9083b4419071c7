"""Recipes, which say what data and which loss, and the one loop that runs them all."""
