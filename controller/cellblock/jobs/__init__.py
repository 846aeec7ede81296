"""Commands, and jobs: code that the gateway runs with no call waiting on it."""
