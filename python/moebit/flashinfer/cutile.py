def is_cuda_tile_available() -> bool:
    """The functions that FlashInfer writes in cuTile need nothing further here."""
    return True
