"""One module for each kind of data file or folder. `data.readers` chooses among them."""
