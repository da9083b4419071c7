"""Search: index photos, store their vectors in a folder, and find photos by text or by photo."""

from hyplib.search.embedding import embed, photo_paths
from hyplib.search.encoding import SKIP_ADVICE
from hyplib.search.index import Index
from hyplib.search.page import query_box, results_page

__all__ = ["SKIP_ADVICE", "Index", "embed", "photo_paths", "query_box", "results_page"]
