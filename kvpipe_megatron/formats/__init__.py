"""KV-Pipe's stored formats: explicit schemas, format versions and atomic writes. No torch."""
