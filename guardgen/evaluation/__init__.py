"""Evidence: quality on labelled data, pictures, the papers' experiments, and speed."""
