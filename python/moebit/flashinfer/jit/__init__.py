"""The names that engines import from FlashInfer's compiler front end. Nothing is compiled."""
