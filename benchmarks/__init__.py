"""Measurements against a plain ipykernel. docs/performance.md states the method.

A *group* is a function that takes a ``Bench`` and yields *rows*. A row holds the samples of one measure,
those of its *baseline*, and its target.
"""
