"""Training jobs, their executor, and the `transformers.Trainer` setup that runs them."""
