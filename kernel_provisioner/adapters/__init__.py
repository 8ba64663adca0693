"""A sandbox in the form that an agent framework expects. Each module needs the extra of its name.

- An adapter only translates. Commands and files go through the Python API, and the host opens no path.
- Nothing that a model chooses widens a limit.
- Output is whole, or the framework is told that it is not.
"""
