"""Measure the accuracy of a model trained on a coreset against baselines. `pipeline.py` lists the stages."""
