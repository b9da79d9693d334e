"""Has none of FlashInfer's source and cache folders, since the stand-in has no such folders."""
