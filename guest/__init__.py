"""The agent that runs inside each sandbox."""
