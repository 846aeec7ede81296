"""The Python SDK. It is written once, async, and `blocking` bridges it to sync code."""
