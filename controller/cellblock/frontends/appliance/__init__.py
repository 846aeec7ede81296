"""What runs in the controller's image, under compose: `python -m cellblock.frontends.appliance`."""
