"""Publish coresets and scores to the Hugging Face Hub, and apply published scores to their source."""
