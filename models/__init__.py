"""Capsule models on `capsule_ops`, their data sets, and one trainer for all of them."""
