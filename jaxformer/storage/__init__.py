"""Files and exported programs."""
