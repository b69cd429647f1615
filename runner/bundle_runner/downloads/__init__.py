"""What libraries download as they run: the models that travel, and a node with no network."""
