"""Measurements against a plain ipykernel."""
