"""From failing cases to findings: shrinking, failure conditions and deduplication."""
