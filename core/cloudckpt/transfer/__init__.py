"""Moving bytes: parts, threads, retries and checksums, written once for every store."""
