"""What a call is given, and the one entry that checks it: the config, masks, positions and requests from `trace`."""
