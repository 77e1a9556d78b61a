"""Records which rows are in each batch of a Trainer, and the model's outputs for them."""
