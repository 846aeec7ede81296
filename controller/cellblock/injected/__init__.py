"""Code that the controller sends into a sandbox, and that runs there."""
