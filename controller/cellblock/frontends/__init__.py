"""The front doors. They parse, call the controller and render; they hold no logic."""
