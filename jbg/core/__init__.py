"""What every layer shares: argument checks, batching, random streams and array helpers."""
