"""What every layer of the package stands on. Nothing here knows about Transformers."""
